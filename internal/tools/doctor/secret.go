package doctor

import (
	"context"
	"net"
	"os"
	"strings"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
)

const secretFix = "put the output of `openssl rand -hex 32` in a file, give every host a copy, and name it in secret_file"

func (d checker) secret(ctx context.Context) Check {
	path := d.config.SecretFile
	// With no cache, Open starts nothing and returns every error in the config.
	_, err := host.Open(ctx, host.Config{SecretFile: path, OtherSecretFiles: d.config.OtherSecretFiles})
	if bad := secretError(err); bad != nil {
		return finding(Fail, "%v", bad).withFix(secretFix)
	}

	if path != "" {
		if info, err := os.Stat(path); err == nil && info.Mode().Perm()&0o007 != 0 {
			return finding(Warn, "%s is open to every user of this machine", path).withFix("chmod o= %s", path)
		}
		return finding(Pass, "from %s", path)
	}
	if os.Getenv(launch.SecretVariable) != "" {
		return finding(Pass, "from %s", launch.SecretVariable)
	}
	if address, err := net.ResolveTCPAddr("tcp", d.config.Listen); err == nil && !address.IP.IsLoopback() {
		return finding(Fail, "there is none, and listening on %s needs one", d.config.Listen).withFix(secretFix)
	}
	return finding(Skip, "there is none, so only hosts on this machine can be reached")
}

// secretError picks the error about the secret out of joined ones.
func secretError(err error) error {
	switch err := err.(type) { //nolint:errorlint // errors.As would stop at the first ConfigError
	case *host.ConfigError:
		if strings.Contains(err.Key, "secret_file") || err.Key == launch.SecretVariable {
			return err
		}
	case interface{ Unwrap() []error }:
		for _, inner := range err.Unwrap() {
			if found := secretError(inner); found != nil {
				return found
			}
		}
	}
	return nil
}
