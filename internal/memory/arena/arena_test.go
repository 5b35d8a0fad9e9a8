package arena

import (
	"fmt"
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASecondMappingIsAlignedAndSeesTheSameBytes(t *testing.T) {
	kernels, _ := os.ReadFile("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
	if len(kernels) > 0 {
		assert.Equal(t, string(kernels), fmt.Sprintln(HugePage))
	}
	checkAlignment(t, 2*HugePage+123)
}

func TestTheHugePagesOfAKernelWith64KiBPages(t *testing.T) {
	defer func(real int) { HugePage = real }(HugePage)
	HugePage = 512 << 20
	checkAlignment(t, 3<<20)
}

func checkAlignment(t *testing.T, size int) {
	a, err := New(size)
	require.NoError(t, err)
	defer a.Close()
	t.Logf("huge pages: %v", a.HugeErr)

	m, err := Map(a.File, size, false)
	require.NoError(t, err)
	defer func() { assert.NoError(t, m.Unmap()) }()
	a.Data[0], a.Data[size-1] = 1, 2
	assert.Equal(t, []byte{1, 2}, []byte{m.Data[0], m.Data[size-1]})
	assert.Zero(t, uintptr(unsafe.Pointer(&m.Data[0]))%uintptr(HugePage))

	_, err = Map(a.File, size+1, false)
	assert.Error(t, err, "a mapping past the end would fault later")
}

func TestAnArenaCannotBeResized(t *testing.T) {
	a, err := NewSparse(8192)
	require.NoError(t, err)
	defer a.Close()
	assert.Error(t, a.File.Truncate(4096))
	assert.Error(t, a.File.Truncate(16384))
}

func TestAnArenaThatDoesNotFitIsRefusedWithBothSizes(t *testing.T) {
	_, err := New(1 << 49)
	require.Error(t, err)
	assert.Regexp(t, `needs 512 TiB \(\d+ bytes\), but .* has .* \(\d+ bytes\) available`, err.Error())
}

func TestAnArenaIsRefusedWhenOthersTakeTheRoomMeanwhile(t *testing.T) {
	free := 96 << 20
	_, err := allocate(80<<20, 0, func() (int, string) {
		defer func() { free -= 64 << 20 }()
		return free, "the group"
	})
	assert.ErrorContains(t, err, "needs 80 MiB (83886080 bytes), but the group has 64 MiB")
}
