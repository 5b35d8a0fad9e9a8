package sdk_test

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
)

func ExampleOptions_Decode() {
	settings := struct {
		Rails   int           `option:"rails"`
		Timeout time.Duration `option:"timeout"`
	}{Rails: 2, Timeout: time.Second}

	// A plugin gets its options as Env.Options.
	err := sdk.NewOptions(map[string]string{"rails": "8"}).Decode(&settings)
	fmt.Println(settings, err)
	fmt.Println(sdk.NewOptions(map[string]string{"rail": "8"}).Decode(&settings))
	// Output:
	// {8 1s} <nil>
	// unknown option "rail" (the options are rails, timeout)
}

// This loop is all that the Read of a transport does if it can map its peer's memory.
func ExamplePlan_Segments() {
	theirs, ours := []byte("decode prefill"), []byte("..............")
	plan := sdk.NewPlan(sdk.Segment{Src: 7, Dst: 0, Len: 7}, sdk.Segment{Src: 0, Dst: 8, Len: 6})

	for s := range plan.Segments() {
		copy(ours[s.Dst:], theirs[s.Src:][:s.Len])
	}
	fmt.Printf("%s (%d bytes)\n", ours, plan.Bytes())
	// Output: prefill.decode (13 bytes)
}

// A transport whose source does the sending passes each plan to it. The source trusts none.
func ExampleDecodePlan() {
	regions := []sdk.Region{{Kind: sdk.HostMemory, Data: make([]byte, 4096)}}

	for _, src := range []int{0, 4000} {
		request, err := sdk.NewPlan(sdk.Segment{Src: src, Len: 100}).MarshalBinary()
		if err != nil {
			panic(err)
		}
		plan, err := sdk.DecodePlan(request, regions)
		fmt.Println(plan.Bytes(), err)
	}
	// Output:
	// 100 <nil>
	// 0 bad plan: it reaches byte 4100 of a source of 4096 bytes
}
