// Package faulty controls the one transport plugin that misbehaves on demand. It is for tests only.
//
// The program is kvhaul-plugin-faulty. It reads its fault from a file when it starts and again at
// each slice of a read, so a test can break and repair it while it runs.
package faulty

// A Fault is one thing for the plugin to do wrong. Most are listed here. Those that lie inside a
// transport are the keys of the tables of bugs in the program, and need the transport Basic.
type Fault string

// None is no fault.
const None Fault = "none"

// Basic is the program's own small transport. The others, "shm" and "tcp", are the shipped ones.
const Basic = "basic"

// SliceBytes is the size of the slices into which reads over shm and tcp are cut. It is small, so
// that a test can interrupt even a small read.
const SliceBytes = 16 << 10

// These fail the start.
const (
	ExitAtStart        Fault = "exit-at-start"        // prints ErrorText and exits 0
	Silent             Fault = "silent"               // prints ErrorText and never a handshake
	WrongVersion       Fault = "wrong-version"        // its handshake has protocol version 99
	Certificate        Fault = "certificate"          // its handshake has a certificate
	StraySocket        Fault = "stray-socket"         // its handshake names a socket outside its folder
	NetRPC             Fault = "net-rpc"              // its handshake names go-plugin's other protocol
	OtherService       Fault = "other-service"        // a go-plugin program, but not for kvhaul
	HangAfterHandshake Fault = "hang-after-handshake" // never accepts on its socket
	HangInOpen         Fault = "hang-in-open"
	FailInOpen         Fault = "fail-in-open"  // returns ErrorText
	PanicInOpen        Fault = "panic-in-open" // panics with ErrorText
	HugeAddress        Fault = "huge-address"
)

// ErrorText is the text of the errors that the plugin prints or returns.
const ErrorText = "the flux capacitor is missing"

// These start and read properly, but print too much or leave a child.
const (
	Banner       Fault = "banner"        // prints before its handshake, the last time with no newline
	OddJSON      Fault = "odd-json"      // prints JSON that is nearly a log line
	Flood        Fault = "flood"         // prints different lines without end, on both outputs
	EndlessLine  Fault = "endless-line"  // prints one line without end
	LeaveChild   Fault = "leave-child"   // starts a child that holds its pipes and its arena
	EscapedChild Fault = "escaped-child" // the same, in a process group of the child's own
)

// Unreachable starts properly, and fails every dial with ErrUnreachable and ErrorText.
const Unreachable Fault = "unreachable"

// IgnoresRegions declares AnyRegion for the Basic transport, which knows only the first.
const IgnoresRegions Fault = "ignores-regions"

// ManyCounters reports counters without limit.
const ManyCounters Fault = "many-counters"

// These act at the next ping, on a process that started with another fault. So a restart cures them.
const (
	Unhealthy    Fault = "unhealthy"     // asks for a restart with ErrorText, and pauses its reads
	StopsServing Fault = "stops-serving" // closes its transport, and says nothing
)

// These act when a slice of a read has been copied.
const (
	// Pause waits until the read is cancelled or the fault changes, and then acts on the new one.
	Pause           Fault = "pause"
	Slow            Fault = "slow"             // takes 50 ms more
	Hang            Fault = "hang"             // ignores a cancel and never returns
	Scribble        Fault = "scribble"         // the same, and writes the slice over and over
	NotStopped      Fault = "not-stopped"      // returns ErrNotStopped, and writes the slice over and over
	WriteLate       Fault = "write-late"       // succeeds, and writes the slice again 100 ms later
	LeakDescriptors Fault = "leak-descriptors" // opens a descriptor, up to 2,000 in the plugin's life
	Fail            Fault = "fail"             // returns ErrorText
	FlipBit         Fault = "flip-bit"         // flips one bit, once in the plugin's life
	RepeatError     Fault = "repeat-error"     // prints ErrorText 100,000 times, once in the plugin's life
	Panic           Fault = "panic"            // panics with ErrorText
	Segfault        Fault = "segfault"         // dies of SIGSEGV with no output, as C code would
	Exit            Fault = "exit"             // exits 0
)

// These speak the protocol without the SDK, which would keep them from breaking it. They must be
// set before the start.
const (
	Raw            Fault = "raw"              // breaks no rule
	NoProgress     Fault = "no-progress"      // its pongs list no connection
	AcceptBadPlans Fault = "accept-bad-plans" // reports ok for a plan that is out of bounds
	AnswerTwice    Fault = "answer-twice"     // sends each read's answer twice
	StaleAnswers   Fault = "stale-answers"    // before each read, fails the previous one and one that never was
	HugeMessage    Fault = "huge-message"     // answers a read with 64 MiB, and writes its blocks over and over
	DropSession    Fault = "drop-session"     // ends the session at a read, and writes its blocks over and over
	OutliveHost    Fault = "outlive-host"     // ignores the end of its standard input and of its session
)

// The plugin's environment.
const (
	FileVariable      = "FAULTY_FILE"      // the file that holds the fault
	TransportVariable = "FAULTY_TRANSPORT" // shm, tcp or Basic
)
