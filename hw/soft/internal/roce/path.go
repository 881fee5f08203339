package roce

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// NewEnvelope returns the headers of packets along path, or an error that explains why
// the port cannot use path.
func (p *Port) NewEnvelope(path hw.Path) (wire.Envelope, error) {
	e, name := wire.Envelope{Framing: p.Framing}, p.Interface.Name
	if !p.Interface.Up {
		return e, fmt.Errorf("%w: the link of %s is down: run `ip link set %[2]s up`, and check its cable or peer", hw.ErrUnreachable, name)
	}
	if err := p.checkMTU(); err != nil {
		return e, err
	}
	path.HopLimit = cmp.Or(path.HopLimit, hw.DefaultHopLimit)
	switch err := e.Route(&p.info, &path); {
	case errors.Is(err, wire.ErrNoGRH):
		return e, fmt.Errorf("%w: %w: set Global and DGID", hw.ErrInvalid, err)
	case wire.AddrOf(path.DGID).IsUnspecified():
		return e, fmt.Errorf("%w: the path has no DGID", hw.ErrInvalid)
	case errors.Is(err, wire.ErrGIDIndex):
		return e, fmt.Errorf("%w: GID index %d is empty: choose another, or give %s its address", hw.ErrInvalid, path.GIDIndex, name)
	case err != nil:
		return e, fmt.Errorf("%w: from %v to %v: %w: choose another GID index",
			hw.ErrInvalid, wire.AddrOf(p.info.GIDs[path.GIDIndex]), wire.AddrOf(path.DGID), err)
	}
	return e, nil
}
