package safelog

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
)

func TestTextIsOnePrintableLine(t *testing.T) {
	assert.Equal(t, `a\nb \x1b[2J\u202eé�`, Text("a\nb\t\x1b[2J\u202eé\xff"))
	assert.Less(t, len(Text(strings.Repeat("\x00", 1<<20))), maxText+20)
}

func TestRepeatsAreCountedAndDoNotHideOtherLines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		l := NewLimiter(hclog.New(&hclog.LoggerOptions{Output: &out}))
		for range 100_000 {
			l.Log(hclog.Warn, "again")
		}
		l.Log(hclog.Warn, "something else")
		assert.Equal(t, perMessage, strings.Count(out.String(), "again"))
		assert.Contains(t, out.String(), "something else")

		time.Sleep(window)
		assert.True(t, l.Log(hclog.Warn, "again"))
		assert.Contains(t, out.String(), "count=99997")
	})
}

func TestAFloodOfDifferentLinesIsBoundedToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		l := NewLimiter(hclog.New(&hclog.LoggerOptions{Output: &out}))
		for i := range 10_000 {
			l.Log(hclog.Info, fmt.Sprint(i))
		}
		assert.Equal(t, perWindow, strings.Count(out.String(), "\n"))
		assert.Len(t, l.seen, perWindow)
	})
}
