package safelog

import (
	"bufio"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABlockedLogDropsLinesAndSaysSoLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, w := io.Pipe()
		log := NewQueued(hclog.New(&hclog.LoggerOptions{Output: w}))
		log.Info("first")
		synctest.Wait()
		for i := range queuedLines + 7 {
			NewQueued(log.Named("part")).Warn("line", "number", i)
			log.Debug("below the level")
		}

		began := time.Now()
		log.Flush()
		log.Flush()
		assert.Equal(t, flushTimeout, time.Since(began), "only the first Flush may wait")

		lines := bufio.NewScanner(r)
		for range 1 + queuedLines {
			require.True(t, lines.Scan())
		}
		assert.Contains(t, lines.Text(), "part: line: number=1023")
		require.True(t, lines.Scan())
		assert.Regexp(t, "dropped.*count=7$", lines.Text())
	})
}

func TestFlushDeliversTheLastLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		log := NewQueued(hclog.New(&hclog.LoggerOptions{Output: &out}))
		for _, words := range []string{"early", "last"} {
			log.Error(words)
			log.Flush()
			assert.Contains(t, out.String(), words)
			time.Sleep(time.Hour)
		}
	})
}
