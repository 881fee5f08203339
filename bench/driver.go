package bench

import "github.com/dpeng/dpeng/hw"

// A driver is an open device at one API level. It passes the completions of one CQ to a
// worker, and serializes all access to that worker.
type driver interface {
	Info() hw.DeviceInfo
	Alloc(size int, access hw.Access) (hw.MR, error)
	NewAH(port int, path hw.Path) (hw.AH, error)

	portInfo() (hw.PortInfo, error)
	counters() (hw.Counters, error)
	// start creates the CQ, and starts passing its completions to w.
	start(w *worker, depth int) error
	newQP(typ hw.QPType, size hw.QPSize, gidIndex int) (queuePair, error)
	// execute runs f with exclusive access to the worker, and waits for it. Only one
	// goroutine may call execute, and only after start.
	execute(f func())
	close() error
}

// A queuePair is a QP that is not yet connected.
type queuePair struct {
	poster   poster
	endpoint hw.Endpoint
	connect  func(hw.QPAttr) error
}

// An opener opens the driver for a run's Params.API.
type opener func(Params) (driver, error)

func (a Adapter) open(p Params) (driver, error) {
	if p.API == Direct {
		return openDirect(a, p.Events)
	}
	return openActor(a, p)
}
