package nixl

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"
)

const (
	// caughtUpMark is a line of our own, by which we tell that all before it has been read.
	caughtUpMark = "\x00caught up"

	maxWarnings = 2
	maxLogLine  = 64 << 10
)

// ucxLog receives UCX's log through a pipe, because that is the only place
// where UCX says which transport it chose or why it would not start. It keeps
// those two things, and passes the messages on.
type ucxLog struct {
	log      hclog.Logger
	pipe     *os.File // the end that UCX reopens
	catching sync.Mutex
	caughtUp chan struct{}

	mu       sync.Mutex
	routes   []route
	warnings []string
}

// newUCXLog starts to read. UCX keeps its log open for the life of the process,
// and would block or die if no one read it, so the reader is never stopped.
func newUCXLog(log hclog.Logger) (*ucxLog, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	u := &ucxLog{log: log, pipe: w, caughtUp: make(chan struct{})}
	go u.read(r)
	return u, nil
}

// path is the value for UCX_LOG_FILE.
func (u *ucxLog) path() string { return fmt.Sprintf("/proc/self/fd/%d", u.pipe.Fd()) }

var ucxMessage = regexp.MustCompile(`\sUCX\s+([A-Z]+)\s+(.*)`)

func (u *ucxLog) read(r io.Reader) {
	var parser routeParser
	lines := bufio.NewReaderSize(r, maxLogLine)
	for {
		raw, _, err := lines.ReadLine()
		if err != nil {
			return
		}
		// The mark may follow a part of a line, if UCX's buffer filled up in the middle of one.
		line, marked := strings.CutSuffix(string(raw), caughtUpMark)
		if routes, inTable := parser.parse(line); inTable {
			u.addRoutes(routes)
		} else if line != "" {
			u.passOn(line)
		}
		if marked {
			u.caughtUp <- struct{}{}
		}
	}
}

func (u *ucxLog) addRoutes(routes []route) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, r := range routes {
		if !slices.Contains(u.routes, r) {
			u.routes = append(u.routes, r)
		}
	}
}

func (u *ucxLog) passOn(line string) {
	m := ucxMessage.FindStringSubmatch(line)
	if m == nil || m[1] != "WARN" && m[1] != "ERROR" && m[1] != "FATAL" {
		u.log.Info(line)
		return
	}
	if m[2] == "unused environment variable: UCX_TCP_CONN_NB" || strings.Contains(m[2], "UCX_WARN_UNUSED_ENV_VARS") {
		return // UCX says that a variable is unused. We set that one ourselves, in case it picks TCP.
	}
	u.log.Warn("UCX: " + m[2])
	u.mu.Lock()
	defer u.mu.Unlock()
	u.warnings = append(u.warnings[max(0, len(u.warnings)-maxWarnings+1):], m[2])
}

// catchUp returns when all that UCX has written so far has been read.
func (u *ucxLog) catchUp() {
	u.catching.Lock()
	defer u.catching.Unlock()
	if _, err := u.pipe.WriteString(caughtUpMark + "\n"); err == nil {
		<-u.caughtUp
	}
}

// seenRoutes returns every route that UCX has chosen, for any peer. UCX prints
// a table only for the first peer that needs it, and does not name the peer.
func (u *ucxLog) seenRoutes() []route {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.routes)
}

// takeWarnings returns UCX's latest warnings and errors since the last call.
func (u *ucxLog) takeWarnings() []string {
	u.mu.Lock()
	defer u.mu.Unlock()
	warnings := u.warnings
	u.warnings = nil
	return warnings
}
