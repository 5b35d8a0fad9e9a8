package testkit

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyNamespacesOtherThanTheParentsAreTrusted(t *testing.T) {
	own, parent := []string{"net:[1]", "mnt:[2]"}, os.Getppid()
	assert.NoError(t, checkApart(fmt.Sprint(parent, " net:[3] mnt:[4]"), own))
	for _, outer := range []string{
		"yes", fmt.Sprint(parent), fmt.Sprint(parent+1, " net:[3] mnt:[4]"),
		fmt.Sprint(parent, " net:[1] mnt:[4]"), fmt.Sprint(parent, " net:[3] mnt:[2]"),
	} {
		assert.Error(t, checkApart(outer, own), outer)
	}
}
