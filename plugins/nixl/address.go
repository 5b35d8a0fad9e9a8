package nixl

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
)

const addressVersion = 1

// address is what peers dial. It travels as JSON behind a CRC-32, since UCX
// parses the metadata without checks and a damaged copy could crash it.
type address struct {
	Version  int      `json:"version"`
	Agent    string   `json:"agent"`
	Backend  string   `json:"backend"`
	Regions  []region `json:"regions"`
	Metadata []byte   `json:"metadata"`
}

// region is where one of the engine's regions lies in a plugin's process.
type region struct {
	Addr uint64 `json:"addr"`
	Len  uint64 `json:"len"`
}

func (r region) span(offset, length int) capi.Span {
	return capi.Span{Addr: r.Addr + uint64(offset), Len: uint64(length)}
}

func (a address) marshal() ([]byte, error) {
	a.Version = addressVersion
	body, err := json.Marshal(a)
	if err != nil {
		return nil, err
	}
	return append(binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(body)), body...), nil
}

func parseAddress(data []byte) (address, error) {
	var a address
	if len(data) < crc32.Size || binary.BigEndian.Uint32(data) != crc32.ChecksumIEEE(data[crc32.Size:]) {
		return a, errors.New("the address is damaged, or not a nixl plugin's")
	}
	if err := json.Unmarshal(data[crc32.Size:], &a); err != nil {
		return a, fmt.Errorf("the address is not a nixl plugin's: %w", err)
	}
	if a.Version != addressVersion {
		return a, fmt.Errorf("the peer's nixl plugin speaks version %d, and ours speaks %d", a.Version, addressVersion)
	}
	if a.Agent == "" || len(a.Regions) == 0 {
		return a, errors.New("the address names no agent or no memory")
	}
	return a, nil
}
