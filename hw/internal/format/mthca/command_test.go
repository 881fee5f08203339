package mthca

import (
	"encoding/binary"
	"errors"
	"testing"

	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/testutil/formattest"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestChecksumOffloadRequiresMemFreeMode(t *testing.T) {
	assert.Equal(t, "capabilities with and without mem-free mode", []uint32{decodeCapabilities(0x80, true), decodeCapabilities(0x80, false)}, []uint32{1 << 18, 0})
}

// The capability is bit 18, which a narrowing conversion to a boolean would lose.
func TestQueryDevLimFlagReportsChecksumOffload(t *testing.T) {
	for flags, expected := range map[uint32]bool{0x80: true, 0xffffff7f: false} {
		driver := Format{}.NewCommandEncoder(func(c format.Command) error {
			assert.Equal(t, "QUERY_DEV_LIM", c.Op, 0x03)
			binary.BigEndian.PutUint32(c.Mailbox[0x44:], flags)
			return nil
		}, nil)
		assert.Equal(t, "offload supported", assert.Must(driver.SupportsChecksums())(t), expected)

		d := formattest.Device{HasChecksums: expected}
		assert.Equal(t, "offload supported, through NewFirmware", assert.Must(d.NewDriver(Format{}).SupportsChecksums())(t), expected)
	}
}

func TestInitHCAFlagsEnableChecksumOffload(t *testing.T) {
	for on, flags := range map[bool]byte{true: 0x38, false: 0} {
		var d formattest.Device
		assert.OK(t, d.NewDriver(Format{}).Start(on))
		assert.Equal(t, "INIT_HCA", d.Commands, []format.Command{{Op: 0x07, Mailbox: []byte{0x17: flags, 0x1ff: 0}}})
		assert.Equal(t, "device calls", d.Calls, [][]any{{on}})
	}
}

func FuzzFirmware(f *testing.F) {
	formattest.FuzzFirmware(f, Format{}, func(a format.Admin) error { return errors.Join(assert.Err(a.SupportsChecksums()), a.Start(true)) })
}
