package sdk

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime/pprof"

	"github.com/hashicorp/go-hclog"
)

// startProfile records a CPU profile until stop is called, if the environment asks for one.
func startProfile(name string, log hclog.Logger) (stop func()) {
	dir := os.Getenv("KVHAUL_PROFILE_DIR")
	if dir == "" {
		return func() {}
	}
	file, err := os.Create(filepath.Join(dir, fmt.Sprintf("%s-plugin-%d.pprof", filepath.Base(name), os.Getpid())))
	if err == nil {
		err = pprof.StartCPUProfile(file)
	}
	if err != nil {
		log.Warn("there will be no CPU profile", "error", err)
		return func() { file.Close() }
	}
	return func() {
		pprof.StopCPUProfile()
		file.Close()
	}
}
