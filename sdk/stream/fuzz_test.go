package stream

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

func FuzzAddress(f *testing.F) {
	f.Add(start(f, 4096, nil).Address())
	f.Add([]byte(`{"version":1,"endpoints":["[::1]:1",""],"key":""}`))
	f.Add([]byte("null"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if a, err := new(transport).parseAddress(data); err == nil {
			require.Len(t, a.Key, len(gate.Key{}))
			require.NotEmpty(t, a.Endpoints)
		}
	})
}

// FuzzRequest checks that whatever the serving side accepts lies within its arena.
func FuzzRequest(f *testing.F) {
	const size = 4096
	f.Add(request(f, sdk.Segment{Src: 10, Len: 100}, sdk.Segment{Src: 4000, Dst: 200, Len: 96}))
	f.Add(request(f, sdk.Segment{Src: 4000, Len: 97}))
	f.Add(appendHeader(nil, kindRead, maxRead))
	f.Add(appendMessage(nil, kindZeros, []byte{0, 4, 0, 0}))
	f.Add(appendMessage(nil, kindZeros, []byte{0, 4, 0, 1}))
	regions := []sdk.Region{{Data: make([]byte, size)}}
	f.Fuzz(func(t *testing.T, data []byte) {
		o, err := readRequest(bytes.NewReader(data), regions)
		if err != nil {
			return
		}
		require.LessOrEqual(t, o.zeros, len(zeros))
		plan := o.plan
		require.Zero(t, plan.SrcRegion())
		require.LessOrEqual(t, plan.Bytes(), maxData)
		total := 0
		for s := range plan.Segments() {
			if total += s.Len; s.Src < 0 || s.Len <= 0 || s.Src+s.Len > size {
				t.Fatalf("the segment %+v was accepted", s)
			}
		}
		require.Equal(t, plan.Bytes(), total)
	})
}

// FuzzAnswer checks that only the one right header lets bytes into the arena.
func FuzzAnswer(f *testing.F) {
	f.Add(appendMessage(nil, kindData, make([]byte, 100)))
	f.Add(appendMessage(nil, kindRefusal, []byte("no")))
	f.Fuzz(func(t *testing.T, data []byte) {
		err := readAnswer(bytes.NewReader(data), 100)
		require.Equal(t, bytes.HasPrefix(data, appendHeader(nil, kindData, 100)), err == nil)
	})
}
