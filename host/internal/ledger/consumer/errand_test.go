package consumer

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

type failureRecorder struct {
	owner
	failure core.Failure
}

func (r *failureRecorder) fail(f core.Failure) { r.failure = f }

func TestAStepThatTheTableForbidsFailsTheOwner(t *testing.T) {
	o := &failureRecorder{}
	e := &errand{owner: o, phase: reading}
	assert.True(t, e.moveTo(diagnosing))
	assert.Empty(t, o.failure)
	assert.False(t, e.moveTo(confirming))
	assert.Equal(t, diagnosing, e.phase)
	assert.Equal(t, core.TransportError, o.failure.Code)
}
