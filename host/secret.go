package host

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/internal/plugin/launch"
)

const (
	minSecretBytes  = 16
	maxOtherSecrets = 16
)

// secrets returns the host's secret, which is empty if it has none, and then the others that it accepts.
func (c Config) secrets() ([]string, error) {
	own, err := c.secret()
	if err == nil && own == "" && len(c.OtherSecretFiles) > 0 {
		err = &ConfigError{Key: "other_secret_files", Message: "needs a secret of this host's own: set secret_file or " + launch.SecretVariable}
	}
	all := []string{own}
	for i, path := range c.OtherSecretFiles {
		other, readErr := readSecret(fmt.Sprintf("other_secret_files[%d]", i), path)
		if err = errors.Join(err, readErr); !slices.Contains(all, other) {
			all = append(all, other)
		}
	}
	return all, err
}

func (c Config) secret() (string, error) {
	switch variable := os.Getenv(launch.SecretVariable); {
	case c.Secret != "":
		return cleanSecret("Secret", c.Secret)
	case c.SecretFile != "":
		return readSecret("secret_file", c.SecretFile)
	case variable != "":
		return cleanSecret(launch.SecretVariable, variable)
	}
	return "", nil
}

func readSecret(key, path string) (string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return "", &ConfigError{Key: key, Message: "cannot be read: " + err.Error()}
	}
	return cleanSecret(key, string(text))
}

// cleanSecret drops what an editor adds to a file, so that the same secret in a variable matches it.
func cleanSecret(key, secret string) (string, error) {
	if secret = strings.TrimSpace(strings.TrimPrefix(secret, "\uFEFF")); len(secret) < minSecretBytes {
		return "", &ConfigError{Key: key, Message: fmt.Sprintf(
			"holds a secret of %d bytes, and the least is %d: make one with `openssl rand -hex 32`", len(secret), minSecretBytes)}
	}
	return secret, nil
}
