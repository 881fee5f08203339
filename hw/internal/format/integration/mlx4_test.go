package integration_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx4"
	"github.com/dpeng/dpeng/hw/internal/format/mlx5"
	"github.com/dpeng/dpeng/hw/wire/capture"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

// The opcodes of the mlx4 firmware commands.
const setPort, init2RTR = 0x0c, 0x1a

// openEthernetPair returns an endpoint with format f, and an mlx5 endpoint in another
// network namespace.
func openEthernetPair(t *testing.T, name string, f format.Format) (local, remote *endpoint) {
	a, b := netlab.NewHostPair(t, 1500)
	return openEndpoint(t, a.Host, name, f), openEndpoint(t, b.Host, name, mlx5.Format{})
}

func (e *endpoint) queryPort() hw.PortInfo { return assert.Must(e.Port(1))(e.t) }

// expectFields fails the test unless tshark decodes the expected fields from frame, with
// no malformed or expert flag.
func expectFields(t *testing.T, link hw.LinkLayer, frame []byte, expected map[string]any) {
	t.Helper()
	var file bytes.Buffer
	w := capture.NewWriter(&file)
	assert.OK(t, errors.Join(w.Write(time.Now(), link, frame), w.Close()))

	expected["_ws.malformed"], expected["_ws.expert"] = "", ""
	names, args := slices.Sorted(maps.Keys(expected)), []string{"-n", "-r", "-", "-T", "fields"}
	for _, name := range names {
		args = append(args, "-e", name)
	}
	tshark := exec.CommandContext(t.Context(), "tshark", args...)
	tshark.Stdin, tshark.Stderr = &file, t.Output()
	actual := strings.Split(strings.TrimSuffix(string(assert.Must(tshark.Output())(t)), "\n"), "\t")
	assert.Equal(t, "fields", len(actual), len(names))
	for i, name := range names {
		var number uint64
		if _, err := fmt.Sscanf(actual[i], "0x%x", &number); err == nil {
			actual[i] = fmt.Sprint(number)
		}
		assert.Equal(t, name, actual[i], fmt.Sprint(expected[name]))
	}
}

func TestTsharkDecodesQP1Send(t *testing.T) {
	assert.SkipUnless(t, "tshark", assert.Err(exec.LookPath("tshark")) == nil)
	// A CM RTU (ready to use) message.
	mad := []byte{0: 1, 1: 0x07, 2: 2, 3: 0x03, 15: 42, 17: 0x14, 27: 7, 255: 0}
	for _, name := range []string{"shm", "eth:eth0", "eth:eth0:5"} {
		t.Run(name, func(t *testing.T) {
			var local, remote *endpoint
			expected := map[string]any{}
			if name == "shm" {
				local, remote = openPair(t, newFabricName(), hw.GSI, mlx4.Format{}, mlx5.Format{})
				expected["infiniband.lrh.slid"], expected["infiniband.lrh.dlid"], expected["infiniband.lrh.sl"] = local.self.LID, remote.self.LID, 3
				expected["infiniband.lrh.vl"] = 0
			} else {
				local, remote = openEthernetPair(t, name, mlx4.Format{})
				connectEndpoints(hw.GSI, local, remote)
				expected["eth.src"], expected["eth.dst"] = local.queryPort().MACs[0], remote.queryPort().MACs[0]
				if expected["vlan.id"], expected["vlan.priority"] = "", ""; len(local.queryPort().VLANs) > 0 {
					expected["vlan.id"], expected["vlan.priority"] = 5, 3
				}
			}
			_, path := local.dest.AH.Query()
			path.Global, path.SL, path.HopLimit, path.TrafficClass, path.FlowLabel = true, 3, 9, 0x28, 0xabcde
			assert.OK(t, local.dest.AH.Modify(path))
			_, actual := local.transfer(mad, hw.Solicited)
			assert.Equal(t, "the MAD", actual, mad)

			for field, value := range map[string]any{
				"grh.sgid": local.self.GID, "grh.dgid": remote.self.GID, "grh.hoplmt": 9, "grh.tclass": 0x28, "grh.flowlabel": 0xabcde,
				"grh.paylen": 12 + 8 + 256 + 4,
				"bth.opcode": 0x64, "bth.se": 1, "bth.p_key": 0xffff, "bth.destqp": 1, "bth.psn": local.self.PSN,
				"deth.q_key": uint32(hw.GSIQKey), "deth.srcqp": 1,
				"mad.mgmtclass": 7, "mad.transactionid": 42, "mad.attributeid": 0x14, "cm.rtu.localcommid": 7,
			} {
				expected["infiniband."+field] = value
			}
			expectFields(t, local.self.LinkLayer, assert.Receive(t, "a frame", local.frames), expected)
		})
	}
}

func TestFramesUseMACFromQPPath(t *testing.T) {
	other := hw.MAC{2, 0, 0, 0, 0, 9}
	for _, changed := range []bool{false, true} {
		local, remote := openEthernetPair(t, "eth:eth0", interceptedFormat{mlx4.Format{}, func(c format.Command, firmware format.Firmware) error {
			if c.Op == init2RTR && changed {
				copy(c.Mailbox[38:], other[:])
			}
			return firmware(c)
		}})
		assert.Must(remote.Register(1, other))(t)
		connectEndpoints(hw.RC, local, remote)
		local.transfer([]byte("hello"), 0)
		expected := map[bool]hw.MAC{false: remote.queryPort().MACs[0], true: other}[changed]
		assert.Equal(t, "destination MAC of the received frame", hw.MAC(assert.Receive(t, "a frame", remote.frames)), expected)
	}
}

func TestPathWithWrongLinkTypeIsRejected(t *testing.T) {
	e := openEndpoint(t, nil, newFabricName(), interceptedFormat{mlx4.Format{}, func(c format.Command, firmware format.Firmware) error {
		c.Mailbox[8] |= 1
		return firmware(c)
	}})
	qp := assert.Must(e.pd.NewQP(hw.QPConfig{SendCQ: e.cq}))(t)
	self := assert.Must(hw.NewEndpoint(e, qp, 1, 0))(t)
	assert.Error(t, hw.Connect(qp, hw.NewQPAttr(self, self)), hw.ErrInvalid, "link type")
	state, _, err := qp.Query()
	assert.Equal(t, "state and error", []any{state, err}, []any{hw.StateInit, nil})
}

func TestFailedSetPortRollsBackTable(t *testing.T) {
	const macTable, vlanTable, gidTable = 2, 3, 5
	errRejected := errors.New("the firmware rejected the command")
	for _, tc := range []struct {
		name  string
		table uint32
		entry hw.Entry
	}{
		{"MAC", macTable, hw.MAC{2, 0, 0, 0, 0, 9}},
		{"VLAN", vlanTable, hw.VLAN(6)},
		{"GID", gidTable, hw.GID{0xfd, 15: 9}},
		{"GID of a MAC", gidTable, hw.MAC{2, 0, 0, 0, 0, 9}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			var rejecting atomic.Bool
			local, remote := openEthernetPair(t, "eth:eth0:5", interceptedFormat{mlx4.Format{}, func(c format.Command, firmware format.Firmware) error {
				if c.Op == setPort && c.Modifier>>8 == tc.table && rejecting.Load() {
					return errRejected
				}
				return firmware(c)
			}})
			before := local.listEntries()
			rejecting.Store(true)
			assert.Error(t, assert.Err(local.Register(1, tc.entry)), errRejected, "table")
			assert.Equal(t, "entries after a failed addition", local.listEntries(), before)
			assert.Error(t, local.Unregister(1, tc.entry), hw.ErrInvalid, "not registered")

			rejecting.Store(false)
			assert.Must(local.Register(1, tc.entry))(t)
			with := local.listEntries()
			assert.Equal(t, "entry is in the table", slices.Contains(with, tc.entry), true)
			if tc.name != "GID of a MAC" {
				rejecting.Store(true)
				assert.Error(t, local.Unregister(1, tc.entry), errRejected, "table")
				assert.Equal(t, "entries after a failed removal", local.listEntries(), with)
				rejecting.Store(false)
			}
			assert.OK(t, local.Unregister(1, tc.entry))
			assert.Equal(t, "entries at the end", local.listEntries(), before)
			connectEndpoints(hw.RC, local, remote)
			local.transfer([]byte("hello"), 0)
		})
	}
}

// listEntries returns the used entries of the port's GID, MAC and VLAN tables.
func (e *endpoint) listEntries() []hw.Entry {
	p := e.queryPort()
	return slices.Concat(listUsedEntries(p.GIDs), listUsedEntries(p.MACs), listUsedEntries(p.VLANs))
}

func listUsedEntries[T interface {
	comparable
	hw.Entry
}](table []T) (entries []hw.Entry) {
	for _, entry := range table {
		if entry != *new(T) {
			entries = append(entries, entry)
		}
	}
	return entries
}

func TestPortUsesTableFromSetPort(t *testing.T) {
	local, _ := openEthernetPair(t, "eth:eth0:5", interceptedFormat{mlx4.Format{}, func(c format.Command, firmware format.Firmware) error {
		if c.Op == setPort && c.Modifier>>8 == 3 && c.Mailbox[12] != 0 {
			c.Mailbox[15]++ // the second VLAN
		}
		return firmware(c)
	}})
	assert.Must(local.Register(1, hw.VLAN(6)))(t)
	assert.Equal(t, "VLANs", local.queryPort().VLANs, []hw.VLAN{5, 7})
}

func TestQP1RejectsUnregisteredGID(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format.Format) {
		local, remote := openEthernetPair(t, "eth:eth0", f)
		connectEndpoints(hw.GSI, local, remote)
		gid := hw.GID{0xfd, 15: 9}
		_, path := local.dest.AH.Query()
		path.GIDIndex = uint8(assert.Must(local.Register(1, gid))(t))
		assert.OK(t, local.dest.AH.Modify(path))
		local.transfer([]byte("hello"), 0)
		assert.OK(t, local.Unregister(1, gid))
		assert.Error(t, local.postSend(nil, 0), hw.ErrInvalid, "is empty now")
	})
}
