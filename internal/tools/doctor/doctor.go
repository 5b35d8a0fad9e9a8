// Package doctor checks whether a config will work on this machine, and says how to mend it.
package doctor

import (
	"context"
	"fmt"
	"iter"
	"os"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/sidecar/client"
)

// A Check is one finding.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	// Fix is there for every warning and failure.
	Fix string `json:"fix,omitempty"`
}

// Status is a check's verdict.
type Status string

// The verdicts.
const (
	Pass Status = "pass"
	Warn Status = "warn" // it will run, but slower or less safely than it could
	Fail Status = "fail"
	Skip Status = "skip" // it does not matter to this config, or cannot be checked yet
)

func finding(status Status, format string, args ...any) Check {
	return Check{Status: status, Detail: fmt.Sprintf(format, args...)}
}

func (c Check) withFix(format string, args ...any) Check {
	c.Fix = fmt.Sprintf(format, args...)
	return c
}

// A checker is one run of the checks.
type checker struct {
	config host.Config
	// running is the status of the sidecar on the config's socket, or nil. The ports and memory that
	// this sidecar holds count as available to the config.
	running *host.Status
}

// Examine yields each finding as it is made, until ctx ends.
// The config has its defaults, as [host.LoadConfig] gives them.
func Examine(ctx context.Context, config host.Config, peers []string) iter.Seq[Check] {
	return func(yield func(Check) bool) {
		d := checker{config: config, running: runningSidecar(ctx, config.Socket)}
		devices := rdmaPorts(os.DirFS("/"))

		type step struct {
			name string
			run  func() Check
		}
		steps := []step{
			{"socket", d.socket},
			{"listen", d.listen},
			{"advertise", func() Check { return d.advertise(ctx) }},
			{"reach", func() Check { return d.reach(ctx) }},
			{"metrics", d.metrics},
			{"secret", func() Check { return d.secret(ctx) }},
			{"memory", d.memory},
			{"huge pages", d.hugePages},
			{"tasks", d.tasks},
			{"descriptors", descriptors},
			{"rdma", func() Check { return rdma(os.DirFS("/"), devices, slices.ContainsFunc(config.Transports, mayUseRDMA)) }},
			{"memlock", func() Check {
				return memlock(lockable(), config.Cache.Bytes()+pluginpb.ProbeBytes, devicesUsed(config.Transports, devices))
			}},
		}
		for _, t := range config.Transports {
			steps = append(steps, step{"transport " + t.Name, func() Check { return d.transport(ctx, t) }})
		}
		for _, address := range peers {
			steps = append(steps, step{"peer " + address, func() Check { return d.peer(ctx, address) }})
		}
		for _, s := range steps {
			check := s.run()
			check.Name = s.name
			if ctx.Err() != nil || !yield(check) {
				return
			}
		}
	}
}

func runningSidecar(ctx context.Context, socket string) *host.Status {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	if status, err := client.Status(ctx, socket); err == nil && status.Incarnation != "" {
		return &status
	}
	return nil
}
