package engine

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// A Domain is a protection domain: its QPs, and their peers, can access only its memory
// regions. Give each tenant its own to isolate them.
type Domain struct {
	engine *Engine
	pd     hw.PD
	// lingering has the done channel of each running [Conn.Linger]. It is guarded by engine.mu.
	lingering map[*Conn]chan struct{}
}

// NewDomain creates a protection domain in addition to the default one, e.Domain.
func (e *Engine) NewDomain() (*Domain, error) {
	pd, err := e.device.NewPD()
	if err != nil {
		return nil, err
	}
	return &Domain{e, pd, map[*Conn]chan struct{}{}}, nil
}

// Alloc returns size bytes of zeroed, registered memory outside the Go heap, which is the
// fastest memory for the device. Allocate a few large regions and subdivide them, rather
// than one for each buffer.
func (d *Domain) Alloc(size int, access hw.Access) (hw.MR, error) { return d.pd.Alloc(size, access) }

// Register registers memory that the application owns, such as a slice or a file mapping.
func (d *Domain) Register(buf []byte, access hw.Access) (hw.MR, error) {
	return d.pd.Register(buf, access)
}

// CheckSGE checks sge against the domain's regions, as [hw.PD.CheckSGE] does.
func (d *Domain) CheckSGE(sge hw.SGE, required hw.Access) error { return d.pd.CheckSGE(sge, required) }

// NewAH creates an address handle for UD sends from port.
func (d *Domain) NewAH(port int, path hw.Path) (hw.AH, error) { return d.pd.NewAH(port, path) }

// NewReplyAH creates an address handle for the sender of a datagram, from the receive's
// completion c and its buffer buf, like ibv_create_ah_from_wc. Send to c.SrcQPN. To reuse
// one handle for many replies, pass a [wire.ReplyPath] to [hw.AH.Modify].
func (d *Domain) NewReplyAH(port int, c *hw.Completion, buf []byte) (hw.AH, error) {
	info, err := d.engine.device.Port(port)
	if err != nil {
		return nil, err
	}
	path, err := wire.ReplyPath(&info, c, buf)
	if err != nil {
		return nil, err
	}
	return d.pd.NewAH(port, path)
}

// Close frees a protection domain from NewDomain. It fails with [hw.ErrBusy] while any
// object created from it is open. It first waits for the connections that linger after
// their Close.
func (d *Domain) Close() error {
	if d == d.engine.Domain {
		return fmt.Errorf("%w: the default domain closes with its engine", hw.ErrInvalid)
	}
	for _, done := range snapshotRegistry(d.engine, d.lingering) {
		<-done
	}
	return d.pd.Close()
}
