//go:build verbs && cgo

package verbs

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

// A dataPath posts requests to a kernel device's queues and polls their completions. The
// caller calls each returned free function after the driver has stopped using the queue.
type dataPath interface {
	name() string
	supports(hw.QPType) bool
	// addressVector returns the form of an address handle that the path's send writers use.
	addressVector(*ibv.AH) (format.AV, error)
	// newCQReader returns a reader that calls onFailure if c can no longer be polled.
	newCQReader(c ibv.CQ, depth int, onFailure func()) (reader format.CQReader, free func(), err error)
	newSRQWriter(ibv.SRQ, hw.SRQConfig) (writer format.SRQWriter, slots int, free func(), err error)
	newQP(ibv.PD, ibv.QPConfig) (ibv.QP, qpRings, error)
}

// qpRings is the send queue and the receive queue of a QP.
type qpRings interface {
	// newWriters is called at creation and after each transition to RESET.
	newWriters() (format.SendWriter, format.RecvWriter)
	// setQKey sets the Q_Key that replaces a request's Q_Key whose high bit is set.
	setQKey(uint32)
	free()
}

// libraryPath is the data path that uses ibv_post_send, ibv_post_recv and ibv_poll_cq.
type libraryPath struct{}

func (libraryPath) name() string            { return "libibverbs" }
func (libraryPath) supports(hw.QPType) bool { return true }

func (libraryPath) addressVector(*ibv.AH) (format.AV, error) { return format.AV{}, nil }

func (libraryPath) newCQReader(c ibv.CQ, depth int, onFailure func()) (format.CQReader, func(), error) {
	reader := ibv.NewCQReader(c, depth, onFailure)
	return reader, reader.Close, nil
}

func (libraryPath) newSRQWriter(s ibv.SRQ, cfg hw.SRQConfig) (format.SRQWriter, int, func(), error) {
	writer := ibv.NewSRQWriter(s, cfg)
	return writer, cfg.Depth, writer.Close, nil
}

func (libraryPath) newQP(p ibv.PD, cfg ibv.QPConfig) (ibv.QP, qpRings, error) {
	q, err := p.NewQP(cfg)
	if err != nil {
		return q, nil, explainQueue(err)
	}
	return q, libraryRings{ibv.NewSendWriter(q, cfg.Size), ibv.NewRecvWriter(q, cfg.Size.RecvDepth, cfg.Size.RecvSGEs)}, nil
}

type libraryRings struct {
	send *ibv.SendWriter
	recv *ibv.RecvWriter
}

func (r libraryRings) newWriters() (format.SendWriter, format.RecvWriter) { return r.send, r.recv }
func (r libraryRings) setQKey(key uint32)                                 { r.send.QKey = key }

func (r libraryRings) free() {
	r.send.Close()
	r.recv.Close()
}
