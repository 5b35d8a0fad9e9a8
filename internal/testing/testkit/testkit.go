// Package testkit holds what the tests that run real processes share. It is for tests only.
package testkit

import (
	"strings"
	"sync"
	"testing"
	"time"
)

// waitLimit has room for a machine that is busy with other work.
const waitLimit = time.Minute

// Eventually waits until condition holds, or fails the test. It calls condition on the caller's
// goroutine, so that may fail the test too.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for began := time.Now(); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Since(began) > waitLimit {
			t.Fatalf("gave up waiting after %s: %s", waitLimit, what)
		}
	}
}

// A Transcript is a log that may be read while it is written.
type Transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *Transcript) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *Transcript) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
