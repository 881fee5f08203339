package roce_test

import (
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/porttest"
)

// newQPInPartition registers a P_Key, and returns a UD QP that uses it.
func newQPInPartition(t *testing.T, d *porttest.Device, key hw.PKey) *porttest.QP {
	t.Helper()
	q := d.NewQP(hw.UD, 1)
	attr := q.AttrFor(q)
	attr.PKeyIndex = uint16(assert.Must(d.Register(1, key))(t))
	return q.Start(attr)
}

func TestExtraPKeyIsUsableByIndex(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		to := newQPInPartition(t, fx.remote, 0x0005)
		for _, nonMember := range []*porttest.QP{fx.local.NewUD(), newQPInPartition(t, fx.local, 0x0005)} {
			nonMember.Send(nonMember.DestFor(to), "of another partition, or limited too")
		}
		newQPInPartition(t, fx.local, 0x8005).Ping(fx.path, to)
		assert.Equal(t, "table", fx.local.PortInfo().PKeys, []uint16{wire.DefaultPKey, 0x0005, 0x8005})
		assert.Equal(t, "packets with a bad P_Key", fx.remote.PortCounters().BadPKey, 2)
	})
}

func TestFreePKeyIndexIsRejected(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		q := fx.local.NewQP(hw.UD, 1)
		attr := q.AttrFor(q)
		attr.PKeyIndex = uint16(assert.Must(fx.local.Register(1, hw.PKey(0x8005)))(t))
		assert.OK(t, fx.local.Unregister(1, hw.PKey(0x8005)))
		assert.Error(t, hw.Connect(q, attr), hw.ErrInvalid, "PKeyIndex")
	})
}

func TestFullTableReturnsErrLimit(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		for key := range hw.PKey(127) {
			assert.Must(fx.local.Register(1, key+1))(t)
		}
		assert.Error(t, assert.Err(fx.local.Register(1, hw.PKey(200))), hw.ErrLimit, "full at 128")
		assert.OK(t, fx.local.Unregister(1, hw.PKey(9)))
		assert.Equal(t, "index", assert.Must(fx.local.Register(1, hw.PKey(200)))(t), 9)
	})
}

func TestOwnedEntriesCannotBeUnregistered(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		for _, own := range []hw.Entry{fx.remote.PortInfo().GIDs[0], hw.PKey(wire.DefaultPKey)} {
			assert.Equal(t, "index", assert.Must(fx.remote.Register(1, own))(t), 0)
			assert.OK(t, fx.remote.Unregister(1, own))
			assert.Error(t, fx.remote.Unregister(1, own), hw.ErrInvalid, "not registered")
		}
		fx.local.NewUD().Ping(fx.path, fx.remote.NewUD())
	})
}

func TestInvalidEntriesAreRejected(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		for _, entry := range []hw.Entry{
			nil, hw.GID{}, hw.GID{0xff, 2}, hw.PKey(0), hw.PKey(0x8000), hw.MAC{}, hw.MAC{1}, hw.VLAN(0), hw.VLAN(4095),
		} {
			assert.Error(t, assert.Err(fx.local.Register(1, entry)), hw.ErrInvalid, "expected a unicast")
			assert.Error(t, fx.local.Unregister(1, entry), hw.ErrInvalid, "")
		}
		assert.Error(t, assert.Err(fx.local.Register(2, hw.PKey(1))), hw.ErrInvalid, "port 2")
	})
}

func TestPortInfoIsACopy(t *testing.T) {
	forEachMedium(t, func(t *testing.T, fx *fixture) {
		clear(fx.local.PortInfo().GIDs)
		assert.OK(t, fx.local.CheckPath(fx.path))
	})
}
