package engine

import (
	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
)

// An SRQLimit reports that an armed SRQ has fewer posted receives than its limit.
// It is an actor message, sent as a pointer to the events PID of [Domain.NewSRQ].
type SRQLimit struct{ SRQ hw.SRQ }

// NewSRQ creates a shared receive queue. events, unless nil, receives the [*SRQLimit]
// that [hw.SRQ.Arm] requests.
func (d *Domain) NewSRQ(cfg hw.SRQConfig, events *actor.PID) (hw.SRQ, error) {
	queue, err := d.pd.NewSRQ(cfg)
	if err != nil {
		return nil, err
	}
	s := &srq{queue, d.engine, events, cfg.WithDefaults().Depth}
	addToRegistry(d.engine, d.engine.srqs, s.Num(), s)
	return s, nil
}

// srq is an SRQ that is registered in engine.srqs, for event routing.
type srq struct {
	hw.SRQ
	engine *Engine
	events *actor.PID
	depth  int
}

func (s *srq) Close() error {
	if err := s.SRQ.Close(); err != nil {
		return err
	}
	removeIfCurrent(s.engine, s.engine.srqs, s.Num(), s)
	return nil
}
