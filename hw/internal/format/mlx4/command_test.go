package mlx4_test

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx4"
	"github.com/dpeng/dpeng/hw/internal/testutil/formattest"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const (
	setPort, init2RTR = 0x0c, 0x1a

	timeoutStep = 4096 * time.Nanosecond
	timeout     = timeoutStep << 14
)

var (
	gids  = []hw.GID{{0: 0xfe, 15: 1}, 2: {0: 0xfe, 15: 3}}
	macs  = []hw.MAC{formattest.OwnMAC, 2: formattest.PeerMAC}
	vlans = []hw.VLAN{4094, 2: vlan}
)

func getLast[T any](all []T) T { return all[len(all)-1] }

func TestQPPathMatchesLinux(t *testing.T) {
	ref := formattest.LoadVectors(t)
	for name, to := range map[string]format.Address{
		"path": formattest.NewLocalAddress(), "path-global": formattest.NewGlobalAddress(), "path-untagged": formattest.NewUntaggedAddress(), "path-tagged": formattest.NewTaggedAddress(vlan),
	} {
		var d formattest.Device
		driver := d.NewDriver(mlx4.Format{})
		assert.OK(t, driver.SetVLANs(2, vlans))
		to.PD = 0 // A path has no PD field.
		assert.OK(t, driver.SetPath(formattest.QPN, &to, timeout))
		assert.Equal(t, name, getLast(d.Commands), format.Command{Op: init2RTR, Modifier: formattest.QPN, Mailbox: ref[name]})
		assert.Equal(t, name+": device call", getLast(d.Calls), []any{hw.QPN(formattest.QPN), to, timeout})
	}
}

func TestACKTimeoutPreservesLinkTypeBit(t *testing.T) {
	for code := range 32 {
		ackTimeout := timeoutStep << code * time.Duration(min(code, 1))
		for linkType, to := range []format.Address{formattest.NewGlobalAddress(), formattest.NewUntaggedAddress()} {
			var d formattest.Device
			to.PD = 0
			assert.OK(t, d.NewDriver(mlx4.Format{}).SetPath(9, &to, ackTimeout))
			assert.Equal(t, "byte with ACK timeout and link type", int(d.Commands[0].Mailbox[8]), code<<3|linkType)
			assert.Equal(t, "device calls", d.Calls, [][]any{{hw.QPN(9), to, ackTimeout}})
		}
	}
}

func TestPortTablesMatchLinux(t *testing.T) {
	ref := formattest.LoadVectors(t)
	var d formattest.Device
	driver := d.NewDriver(mlx4.Format{})
	assert.OK(t, errors.Join(driver.SetMACs(1, macs), driver.SetVLANs(2, vlans), driver.SetGIDs(2, gids)))
	padMailbox := func(name string, entrySize int) []byte {
		return append(bytes.Clone(ref[name]), make([]byte, 128*entrySize-len(ref[name]))...)
	}
	assert.Equal(t, "commands", d.Commands, []format.Command{
		{Op: setPort, Modifier: 0x201, Mailbox: padMailbox("macs", 8)},
		{Op: setPort, Modifier: 0x302, Mailbox: padMailbox("vlans", 4)},
		{Op: setPort, Modifier: 0x502, Mailbox: padMailbox("gids", 16)},
	})
	assert.Equal(t, "device calls", d.Calls, [][]any{{1, macs}, {2, vlans}, {2, gids}})
}

func TestPortTableRejectsTooManyEntries(t *testing.T) {
	var d formattest.Device
	driver, full := d.NewDriver(mlx4.Format{}), []hw.VLAN{125: vlan}
	assert.OK(t, driver.SetVLANs(1, full))
	assert.Error(t, driver.SetVLANs(1, make([]hw.VLAN, 127)), hw.ErrLimit, "at most 126")
	assert.Error(t, driver.SetGIDs(1, make([]hw.GID, 129)), hw.ErrLimit, "at most 128")
	assert.Equal(t, "device calls", d.Calls, [][]any{{1, full}})
}

func TestSetPathRequiresVLANInPortTable(t *testing.T) {
	d := formattest.Device{Err: errors.New("rejected")}
	driver, to := d.NewDriver(mlx4.Format{}), formattest.NewTaggedAddress(vlan)
	assert.Error(t, driver.SetVLANs(2, vlans), d.Err, "")
	d.Err = nil
	assert.OK(t, driver.SetVLANs(1, vlans))
	assert.Error(t, driver.SetPath(9, &to, timeout), hw.ErrInvalid, "VLAN 291 is not in the table of port 2")

	// A free slot is not VLAN 0.
	assert.OK(t, driver.SetVLANs(2, vlans))
	to, sent := formattest.NewTaggedAddress(0), len(d.Commands)
	assert.Error(t, driver.SetPath(9, &to, timeout), hw.ErrInvalid, "VLAN 0 is not in the table")
	assert.Equal(t, "commands", len(d.Commands), sent)
}

func FuzzFirmware(f *testing.F) {
	formattest.FuzzFirmware(f, mlx4.Format{}, func(a format.Admin) error {
		return errors.Join(a.SetMACs(1, macs), a.SetGIDs(1, gids), a.SetVLANs(2, vlans), a.SetPath(9, new(formattest.NewTaggedAddress(vlan)), timeout))
	})
}
