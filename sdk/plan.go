package sdk

import (
	"fmt"
	"iter"

	"google.golang.org/protobuf/proto"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A Segment is one copy: Len bytes from offset Src of the peer's region to offset Dst of ours.
type Segment struct{ Src, Dst, Len int }

// A Plan is an immutable list of segments whose destinations do not overlap. It is stored in a
// compact form and expanded as it is read, so iterate over it and do not collect it.
type Plan struct{ p plan.Plan }

// NewPlan returns a plan of the given segments between the first regions of both sides, for tests.
// It leaves out empty segments and merges neighbours.
func NewPlan(segments ...Segment) Plan {
	p := plan.Plan{Shapes: []plan.Shape{nil}}
	for _, s := range segments {
		if s.Len > 0 {
			p.Add(plan.Run{Src: s.Src, Dst: s.Dst, Len: s.Len})
		}
	}
	return Plan{p}
}

// SrcRegion returns the number of the peer's region that the plan reads.
func (p Plan) SrcRegion() int { return p.p.SrcRegion }

// DstRegion returns the number of our region that the plan writes: an index into [Env.Regions].
func (p Plan) DstRegion() int { return p.p.DstRegion }

// Bytes returns the sum of the segments' lengths.
func (p Plan) Bytes() int { return p.p.Bytes }

// After returns what is left of the plan once its first n bytes have been copied, in the order of
// [Plan.Segments]. With it a transport can go on with a read that was interrupted.
func (p Plan) After(n int) Plan {
	for n = min(n, p.p.Bytes); n > 0; {
		var done plan.Plan
		done, p.p = p.p.Cut(n)
		n -= done.Bytes
	}
	return p
}

// Segments yields the segments, in the same order wherever the plan is decoded.
// It allocates nothing for each of them.
func (p Plan) Segments() iter.Seq[Segment] { return plan.Segments[Segment](p.p) }

// MaxEncodedPlan bounds the size of [Plan.MarshalBinary] for a plan given to [Conn.Read].
const MaxEncodedPlan = 2 << 20

// MarshalBinary returns the plan's compact form, for a peer's [DecodePlan]. It is usually under
// a hundred bytes, and every version of the SDK reads it.
func (p Plan) MarshalBinary() ([]byte, error) { return proto.Marshal(p.p.Proto()) }

// DecodePlan reads an untrusted plan that a peer asks this side to serve from regions.
// It fails unless every segment's source lies within regions[plan.SrcRegion()].
func DecodePlan(data []byte, regions []Region) (Plan, error) {
	var m pluginpb.Plan
	if err := proto.Unmarshal(data, &m); err != nil {
		return Plan{}, fmt.Errorf("bad plan: %w", err)
	}
	p, err := plan.FromProto(&m)
	if err != nil {
		return Plan{}, err
	}
	reach, _ := p.Reach()
	if err := within("source", p.SrcRegion, reach, sizes(regions)); err != nil {
		return Plan{}, err
	}
	return Plan{p}, nil
}

// checkedPlan reads the host's plan for a read between regions of the given sizes.
func checkedPlan(m *pluginpb.Plan, theirs, ours []int) (plan.Plan, error) {
	p, err := plan.FromProto(m)
	if err != nil {
		return p, err
	}
	src, dst := p.Reach()
	if err := within("source", p.SrcRegion, src, theirs); err != nil {
		return p, err
	}
	return p, within("destination", p.DstRegion, dst, ours)
}

func within(side string, region, reach int, sizes []int) error {
	if region >= len(sizes) {
		return fmt.Errorf("bad plan: its %s is region %d of %d", side, region, len(sizes))
	}
	if reach > sizes[region] {
		return fmt.Errorf("bad plan: it reaches byte %d of a %s of %d bytes", reach, side, sizes[region])
	}
	return nil
}
