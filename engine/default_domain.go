package engine

import (
	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/hw"
)

// Engine declares these methods of its embedded Domain because go doc omits promoted methods.

// Alloc returns size bytes of zeroed, registered memory in the default protection domain.
// See [Domain.Alloc].
func (e *Engine) Alloc(size int, access hw.Access) (hw.MR, error) {
	return e.Domain.Alloc(size, access)
}

// Register registers memory that the application owns in the default protection domain.
// See [Domain.Register].
func (e *Engine) Register(buf []byte, access hw.Access) (hw.MR, error) {
	return e.Domain.Register(buf, access)
}

// CheckSGE checks sge against the regions of the default protection domain. See [Domain.CheckSGE].
func (e *Engine) CheckSGE(sge hw.SGE, required hw.Access) error {
	return e.Domain.CheckSGE(sge, required)
}

// NewQP creates a queue pair in the default protection domain. See [Domain.NewQP].
func (e *Engine) NewQP(cfg QPConfig) (*qp.QP, error) { return e.Domain.NewQP(cfg) }

// NewSRQ creates a shared receive queue in the default protection domain. See [Domain.NewSRQ].
func (e *Engine) NewSRQ(cfg hw.SRQConfig, events *actor.PID) (hw.SRQ, error) {
	return e.Domain.NewSRQ(cfg, events)
}

// NewAH creates an address handle in the default protection domain. See [Domain.NewAH].
func (e *Engine) NewAH(port int, path hw.Path) (hw.AH, error) { return e.Domain.NewAH(port, path) }

// NewReplyAH creates an address handle for the sender of a datagram, in the default
// protection domain. See [Domain.NewReplyAH].
func (e *Engine) NewReplyAH(port int, c *hw.Completion, buf []byte) (hw.AH, error) {
	return e.Domain.NewReplyAH(port, c, buf)
}
