package launch

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const (
	maxLine   = 4096 // the rest of a longer line is dropped
	lastLines = 3    // how many are kept to explain a death
	maxFields = 16   // of a JSON line

	// A plugin that floods is read at 64 KiB a millisecond at most, which costs us little of a core.
	floodBytes = 64 << 10
)

var signalLine = regexp.MustCompile(`^SIG[A-Z]+: `)

// isFatal recognizes the line with which a Go or C++ program starts to die. What follows it is
// usually a stack trace, so the very last lines would say nothing. It sees every line of a flood,
// and so keeps most of them from the regular expression.
func isFatal(line string) bool {
	return strings.HasPrefix(line, "panic: ") || strings.HasPrefix(line, "fatal error: ") ||
		strings.HasPrefix(line, "terminate called ") || strings.HasPrefix(line, "SIG") && signalLine.MatchString(line)
}

// output logs what a plugin prints, and keeps what would explain its death.
type output struct {
	log *safelog.Limiter

	mu    sync.Mutex
	fatal string
	last  []string
}

// drain reads r to its end. Lines for which intercept returns true are not logged.
func (o *output) drain(r io.Reader, intercept func(line string) bool) {
	lines := bufio.NewReaderSize(r, maxLine)
	read, continued := 0, false
	for {
		raw, more, err := lines.ReadLine()
		if err != nil {
			return
		}
		if line := strings.TrimSpace(string(raw)); !continued && line != "" && !intercept(line) {
			o.record(line)
		}
		continued = more
		if read += len(raw) + 32; read > floodBytes { // short lines cost more than their length
			read = 0
			time.Sleep(time.Millisecond)
		}
	}
}

func (o *output) record(line string) {
	level, msg, args := parseLine(line)
	o.mu.Lock()
	if isFatal(msg) && o.fatal == "" {
		o.fatal, level = msg, hclog.Error
	}
	if level >= hclog.Info {
		words := msg
		for i := 0; i < len(args); i += 2 {
			words += fmt.Sprintf(" %s=%q", args[i], args[i+1])
		}
		o.last = append(o.last[max(len(o.last)-lastLines+1, 0):], words)
	}
	o.mu.Unlock()
	o.log.Log(level, msg, args...)
}

// parseLine understands go-hclog's JSON, and takes anything else as plain text.
func parseLine(line string) (level hclog.Level, msg string, args []any) {
	var fields map[string]any
	if line[0] != '{' || json.Unmarshal([]byte(line), &fields) != nil {
		return hclog.Info, safelog.Text(line), nil
	}
	msg, ok := fields["@message"].(string)
	if !ok {
		return hclog.Info, safelog.Text(line), nil
	}
	name, _ := fields["@level"].(string)
	if level = hclog.LevelFromString(name); level < hclog.Trace || level > hclog.Error {
		level = hclog.Info
	}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if !strings.HasPrefix(key, "@") && len(args) < 2*maxFields {
			args = append(args, safelog.Text(key), safelog.Text(fmt.Sprint(fields[key])))
		}
	}
	return level, safelog.Text(msg), args
}

// explain adds the plugin's fatal message, or its last lines of output, to how it ended.
func (o *output) explain(exitStatus string) string {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case strings.HasPrefix(o.fatal, "SIG") && !strings.HasPrefix(exitStatus, "signal"):
		return "signal " + o.fatal // Go catches the signal, names it and exits with 2
	case o.fatal != "":
		return exitStatus + ": " + o.fatal
	case len(o.last) > 0:
		return exitStatus + "; its last words: " + safelog.Text(strings.Join(o.last, " | "))
	}
	return exitStatus
}
