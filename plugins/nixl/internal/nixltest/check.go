package nixltest

import (
	"bytes"
	"crypto/rand"
	"testing"
	"time"
)

// Timeout bounds every wait of a test. It has to cover an emulated machine.
const Timeout = 2 * time.Minute

// Fill overwrites b with random bytes.
func Fill(b []byte) { _, _ = rand.Read(b) } // it never fails

// Eventually waits until done reports true.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// RequireSame compares two arenas, without printing them if they differ.
func RequireSame(t testing.TB, want, got []byte) {
	t.Helper()
	if bytes.Equal(want, got) {
		return
	}
	for i := range want {
		if want[i] != got[i] {
			t.Fatalf("byte %d of %d is %#x, and should be %#x", i, len(want), got[i], want[i])
		}
	}
}
