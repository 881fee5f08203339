package sysfs_test

import (
	"net/netip"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/sysfs"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// host is a sysfs tree with an iWARP device, and a ConnectX that has an InfiniBand port and a
// RoCE port. The RoCE port has one address of this namespace, 127.0.0.1, and one of another
// namespace.
const host = `
infiniband/mlx5_0/node_type 1: CA
infiniband/mlx5_0/node_guid 0c42:a103:0065:9d2a
infiniband/mlx5_0/device/uevent DRIVER=mlx5_core\nPCI_CLASS=20700
infiniband/mlx5_0/ports/1/state 2: INIT
infiniband/mlx5_0/ports/1/link_layer InfiniBand
infiniband/mlx5_0/ports/1/lid 0x1a
infiniband/mlx5_0/ports/1/gids/0 fe80:0000:0000:0000:0c42:a103:0065:9d2a
infiniband/mlx5_0/ports/1/gids/1 fe80:0000:0000:0000:0000:0000:0000:0000
infiniband/mlx5_0/ports/2/state 4: ACTIVE
infiniband/mlx5_0/ports/2/link_layer Ethernet
infiniband/mlx5_0/ports/2/lid 0x0
infiniband/mlx5_0/ports/2/gids/0 0000:0000:0000:0000:0000:ffff:c000:0209
infiniband/mlx5_0/ports/2/gid_attrs/types/0 RoCE v2
infiniband/mlx5_0/ports/2/gids/1 0000:0000:0000:0000:0000:0000:0000:0000
infiniband/mlx5_0/ports/2/gids/2 0000:0000:0000:0000:0000:ffff:7f00:0001
infiniband/mlx5_0/ports/2/gid_attrs/types/2 IB/RoCE v1
infiniband/mlx5_0/ports/2/gids/3 0000:0000:0000:0000:0000:ffff:7f00:0001
infiniband/mlx5_0/ports/2/gid_attrs/types/3 RoCE v2
infiniband/mlx5_0/ports/2/gid_attrs/ndevs/3 ens1f1
infiniband/mlx5_0/ports/2/gids/4 0000:0000:0000:0000:0000:0000:0000:0000
infiniband/mlx5_0/ports/2/counters/port_xmit_packets 1000
infiniband/mlx5_0/ports/2/counters/port_rcv_packets 2
infiniband/mlx5_0/ports/2/hw_counters/local_ack_timeout_err 7
infiniband/siw0/node_type 4: RNIC
infiniband/siw0/parent eth0
infiniband_verbs/uverbs3/ibdev mlx5_0
infiniband_mad/issm1/ibdev mlx5_0
infiniband_mad/issm1/port 2
infiniband_mad/umad0/ibdev mlx5_0
infiniband_mad/umad0/port 1
infiniband_mad/umad1/ibdev mlx5_0
infiniband_mad/umad1/port 2`

func newSys() fstest.MapFS {
	sys := fstest.MapFS{}
	for line := range strings.Lines(strings.TrimSpace(host)) {
		name, text, _ := strings.Cut(line, " ")
		sys["class/"+name] = &fstest.MapFile{Data: []byte(strings.ReplaceAll(text, `\n`, "\n"))}
	}
	return sys
}

func TestFind(t *testing.T) {
	sys := newSys()
	assert.Equal(t, "names", sysfs.Names(sys), []string{"mlx5_0", "siw0"})
	assert.Equal(t, "names without RDMA", sysfs.Names(fstest.MapFS{}), nil)
	for _, name := range []string{"", "mlx5_1", "../infiniband/mlx5_0"} {
		assert.Error(t, assert.Err(sysfs.Find(sys, name)), hw.ErrNoDevice, "")
	}

	d := assert.Must(sysfs.Find(sys, "mlx5_0"))(t)
	assert.Equal(t, "device", []any{d.Driver, d.GUID, d.IWARP, d.Node, d.MADNode(2), d.Interface(2, 3), d.Present()},
		[]any{"mlx5_core", uint64(0x0c42a10300659d2a), false, "uverbs3", "umad1", "ens1f1", true})
	delete(sys, "class/infiniband_verbs/uverbs3/ibdev")
	assert.Equal(t, "Present after the uverbs node is removed", d.Present(), false)

	d = assert.Must(sysfs.Find(sys, "siw0"))(t)
	assert.Equal(t, "iWARP device", []any{d.Driver, d.IWARP, d.Node}, []any{"", true, ""})
}

func TestPorts(t *testing.T) {
	gid := func(text string) hw.GID { return netip.MustParseAddr(text).As16() }
	ports := assert.Must(assert.Must(sysfs.Find(newSys(), "mlx5_0"))(t).Ports())(t)
	assert.Equal(t, "ports", ports, []hw.PortInfo{{
		State: hw.PortInit, LinkLayer: hw.InfiniBand, LID: 26,
		GIDs: []hw.GID{gid("fe80::c42:a103:65:9d2a")}, GIDTypes: []hw.GIDType{hw.GIDInfiniBand},
	}, {
		State: hw.PortActive, LinkLayer: hw.Ethernet,
		GIDs:     []hw.GID{{}, {}, gid("127.0.0.1"), gid("127.0.0.1")},
		GIDTypes: []hw.GIDType{hw.GIDRoCEv2, 0, hw.GIDRoCEv1, hw.GIDRoCEv2},
	}})
	assert.Equal(t, "the chosen GID", assert.Must(ports[1].ChooseGID(netip.Addr{}))(t), 3)
}

func TestCounters(t *testing.T) {
	d := assert.Must(sysfs.Find(newSys(), "mlx5_0"))(t)
	assert.Equal(t, "counters", d.CountersSince(2, hw.Counters{PacketsSent: 400, PacketsReceived: 900}), hw.Counters{PacketsSent: 600, Timeouts: 7})
}
