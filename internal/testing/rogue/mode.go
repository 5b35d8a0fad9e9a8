// Package rogue directs a transport plugin that misbehaves on demand. It is for tests only.
//
// The plugin, in rogue-plugin, wraps a real transport. It reads its mode from a file when it
// starts and again at each slice of a read, so a test can break and repair it while it runs.
package rogue

// A Mode is one way to misbehave.
type Mode string

// Honest is the real transport, with reads cut into slices of SliceBytes, one at a time.
const Honest Mode = "honest"

// SliceBytes is small, so that even a small read has a middle.
const SliceBytes = 16 << 10

// These fail the start.
const (
	ExitAtStart        Mode = "exit-at-start"        // prints Complaint and exits 0
	Silent             Mode = "silent"               // prints Complaint and never a handshake
	WrongVersion       Mode = "wrong-version"        // its handshake has protocol version 99
	Certificate        Mode = "certificate"          // its handshake has a certificate
	StraySocket        Mode = "stray-socket"         // its handshake names a socket outside its folder
	NetRPC             Mode = "net-rpc"              // its handshake names go-plugin's other protocol
	OtherService       Mode = "other-service"        // a go-plugin program, but not for kvhaul
	HangAfterHandshake Mode = "hang-after-handshake" // never accepts on its socket
	HangInOpen         Mode = "hang-in-open"
	FailInOpen         Mode = "fail-in-open"  // returns Complaint
	PanicInOpen        Mode = "panic-in-open" // panics with Complaint
	HugeAddress        Mode = "huge-address"
)

// Complaint is what the plugin says when it fails in words.
const Complaint = "the flux capacitor is missing"

// These start and read properly, but are a nuisance.
const (
	Banner       Mode = "banner"        // prints before its handshake, the last time with no newline
	OddJSON      Mode = "odd-json"      // prints JSON that is nearly a log line
	Flood        Mode = "flood"         // prints different lines without end, on both outputs
	EndlessLine  Mode = "endless-line"  // prints one line without end
	LeaveChild   Mode = "leave-child"   // starts a child that holds its pipes and its arena
	EscapedChild Mode = "escaped-child" // the same, in a process group of the child's own
)

// Unreachable starts properly, and meets every dial with Complaint as an ErrUnreachable.
const Unreachable Mode = "unreachable"

// These act when a slice of a read has been copied.
const (
	// Pause waits until the read is cancelled or the mode changes, and then acts on the new one.
	Pause      Mode = "pause"
	Slow       Mode = "slow"        // takes 50 ms more
	Hang       Mode = "hang"        // ignores a cancel and never returns
	Scribble   Mode = "scribble"    // the same, and writes the slice over and over
	NotStopped Mode = "not-stopped" // returns ErrNotStopped, and writes the slice over and over
	WriteLate  Mode = "write-late"  // succeeds, and writes the slice again 100 ms later
	Leak       Mode = "leak"        // opens 100 descriptors, once in the plugin's life
	Fail       Mode = "fail"        // returns Complaint
	FlipBit    Mode = "flip-bit"    // flips one bit, once in the plugin's life
	Nag        Mode = "nag"         // prints Complaint 100,000 times, once in the plugin's life
	Panic      Mode = "panic"       // panics with Complaint
	Segfault   Mode = "segfault"    // dies of SIGSEGV with no word, as C code would
	Exit       Mode = "exit"        // exits 0
)

// These break the protocol, which the SDK would not allow. They must be set before the start.
const (
	// AnswerTwice meets each read by answering the one before it again, and one that never was.
	AnswerTwice Mode = "answer-twice"
	// HugeMessage answers a read with 64 MiB, and writes its blocks over and over.
	HugeMessage Mode = "huge-message"
	// DropSession meets a read by ending the session, and writes its blocks over and over.
	DropSession Mode = "drop-session"
	// Cling takes no notice of its host's death.
	Cling Mode = "cling"
)

// The plugin's environment.
const (
	ModeFileVariable  = "ROGUE_MODE_FILE"
	TransportVariable = "ROGUE_TRANSPORT" // the real one: shm or tcp
)
