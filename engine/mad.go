package engine

import (
	"io"

	"github.com/dpeng/dpeng/engine/agent"
	"github.com/dpeng/dpeng/engine/internal/cm"
	"github.com/dpeng/dpeng/engine/internal/madqp"
	"github.com/dpeng/dpeng/engine/internal/portagent"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/madtransport"
)

// NewAgent registers an agent for management datagrams on a port. Port numbers start at 1.
func (e *Engine) NewAgent(port int, filter mad.Filter) (*agent.Agent, error) {
	if _, err := e.Port(port); err != nil {
		return nil, err
	}
	if err := e.beginCreate(); err != nil {
		return nil, err
	}
	defer e.pendingCreates.Done()

	a, err := engineapi.OpenAgent(e.mads, port, filter, func(a io.Closer) { removeFromRegistry(e, e.closers, a) })
	if err != nil {
		return nil, err
	}
	addToRegistry(e, e.closers, a, a)
	return a.(*agent.Agent), nil
}

// startManagement starts the services that the device does not implement itself: a MAD
// transport on QP0 and QP1 with the ports' management agents, and a connection manager.
func (e *Engine) startManagement() (err error) {
	if e.mads, _ = e.device.(madtransport.Device); e.mads == nil {
		mux, err := madqp.Open(e.device, e.pollers)
		if err != nil {
			return err
		}
		defer mux.Start()
		e.mads = mux
		if err := portagent.Serve(e.device, mux); err != nil {
			return err
		}
	}
	if e.connector, _ = e.device.(hw.Connector); e.connector == nil {
		e.manager, err = cm.New(e.device, e.mads, e.config.Logger)
		e.connector = e.manager
	}
	return err
}
