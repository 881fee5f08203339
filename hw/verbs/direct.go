//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
	"github.com/dpeng/dpeng/hw/verbs/internal/selftest"
)

// directPath is the data path that uses dpeng's own ring formats, without calls into C.
//
// It never removes a QP's CQEs from the middle of a CQ, as a provider does. After the kernel
// has reset or destroyed a QP, the driver drains the QP's CQs, and buffers the completions for
// Poll.
type directPath struct{ family ibv.Family }

func newDirectPath(driver string) (dataPath, error) {
	switch {
	case strings.HasPrefix(driver, "mlx5"):
		family, err := ibv.NewMLX5()
		return directPath{family}, err
	case strings.HasPrefix(driver, "mlx4"):
		return directPath{ibv.MLX4{}}, nil
	default:
		return nil, fmt.Errorf("%w: the direct path needs an mlx5 or mlx4 adapter, but the device's driver is %q", hw.ErrInvalid, driver)
	}
}

func runSelfTest(d hw.Device) error {
	if err := selftest.Run(d, 5*time.Second); err != nil {
		return fmt.Errorf("the direct path failed its self-test; open the device without Direct: %w", err)
	}
	return nil
}

func (p directPath) name() string { return p.family.Name() }

func (p directPath) supports(typ hw.QPType) bool {
	_, datagrams := p.family.(ibv.AHMapper)
	return datagrams || !typ.IsDatagram()
}

func (p directPath) addressVector(a *ibv.AH) (format.AV, error) {
	if v, ok := p.family.(ibv.AHMapper); ok {
		return v.MapAH(a)
	}
	return format.AV{}, nil
}

func (p directPath) newCQReader(c ibv.CQ, depth int, _ func()) (format.CQReader, func(), error) {
	r, err := p.family.MapCQ(c)
	if err = cmp.Or(err, ibv.CheckGeometry(r, p.family.CQGeometry(depth))); err != nil {
		return nil, nil, err
	}
	return p.family.CQReader(r), func() {}, nil
}

func (p directPath) newSRQWriter(s ibv.SRQ, cfg hw.SRQConfig) (format.SRQWriter, int, func(), error) {
	r, err := p.family.MapSRQ(s)
	if err = cmp.Or(err, ibv.CheckGeometry(r, p.family.SRQGeometry(cfg.Depth, cfg.SGEs))); err != nil {
		return nil, 0, nil, err
	}
	return p.family.SRQWriter(r), r.Slots, func() {}, nil
}

func (p directPath) newQP(pd ibv.PD, cfg ibv.QPConfig) (ibv.QP, qpRings, error) {
	q, err := p.family.NewQP(pd, cfg)
	if err != nil {
		return q, nil, explainQueue(err)
	}
	r := &directRings{format: p.family, queue: format.SendQueue{Type: cfg.Type}}
	if r.QPRings, err = p.family.MapQP(q); err == nil {
		err = r.CheckGeometry(r.format, r.queue, cfg.Size)
	}
	if err != nil {
		return q, nil, errors.Join(err, q.Close())
	}
	return q, r, nil
}

type directRings struct {
	ibv.QPRings
	format format.Format
	queue  format.SendQueue
}

func (r *directRings) newWriters() (format.SendWriter, format.RecvWriter) {
	return r.NewWriters(r.format, r.queue)
}

func (*directRings) setQKey(uint32) {} // The adapter substitutes the Q_Key.
func (*directRings) free()          {}
