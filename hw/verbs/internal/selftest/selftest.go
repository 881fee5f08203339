// Package selftest checks that a driver and its device agree on the ring formats. Each message
// passes through a write, a read and a send on a loopback QP, and is then compared with the
// original.
package selftest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
)

const (
	// roundCount wraps each ring at least twice, which covers both values of its owner bit.
	roundCount   = 64
	requestCount = 4 // work requests per round
	slotSize     = roundCount * roundCount
)

type test struct {
	device  hw.Device
	timeout time.Duration
	objects []io.Closer
	cq      hw.CQ
	qp      hw.QP
	mr      hw.MR
}

// Run transfers messages of many sizes over a QP that is connected to itself on the first
// active port. timeout bounds each wait for completions or an event. No other goroutine may
// call device.NextEvent during Run.
func Run(device hw.Device, timeout time.Duration) error {
	t := &test{device: device, timeout: timeout}
	err := t.connect()
	for round := 0; err == nil && round < roundCount; round++ {
		size := 1 + round*round
		if err = t.transferMessage(size); err != nil {
			err = fmt.Errorf("transfer %d, of %d bytes: %w", round+1, size, err)
		}
	}
	for _, object := range slices.Backward(t.objects) {
		err = errors.Join(err, object.Close())
	}
	return err
}

func (t *test) connect() error {
	pd, err := t.device.NewPD()
	if err != nil {
		return err
	}
	t.objects = append(t.objects, pd)
	if t.mr, err = pd.Alloc(requestCount*slotSize, hw.LocalWrite|hw.RemoteWrite|hw.RemoteRead); err != nil {
		return err
	}
	t.objects = append(t.objects, t.mr)
	if t.cq, err = t.device.NewCQ(requestCount); err != nil {
		return err
	}
	t.objects = append(t.objects, t.cq)
	size := hw.QPSize{SendDepth: requestCount, RecvDepth: 1, Inline: min(100, t.device.Info().Limits.MaxInlineData)}
	if t.qp, err = pd.NewQP(hw.QPConfig{SendCQ: t.cq, QPSize: size}); err != nil {
		return err
	}
	t.objects = append(t.objects, t.qp)
	self, err := hw.NewEndpoint(t.device, t.qp, t.findActivePort(), hw.AnyGID)
	if err != nil {
		return err
	}
	return hw.Connect(t.qp, hw.NewQPAttr(self, self))
}

// findActivePort returns 1 if no port is active, so that the caller reports that port's error.
func (t *test) findActivePort() int {
	for num := 1; num <= t.device.Info().Ports; num++ {
		if p, err := t.device.Port(num); err == nil && p.State == hw.PortActive {
			return num
		}
	}
	return 1
}

// transferMessage copies size bytes from slot 0 to slot 3, through slots 1 and 2.
func (t *test) transferMessage(size int) error {
	slot := func(i int) []hw.SGE { return []hw.SGE{t.mr.SGE(i*slotSize, size)} }
	sent, received := slot(0)[0].Buf, slot(3)[0].Buf
	clear(t.mr.Bytes())
	for i := range sent {
		sent[i] = byte(1 + (size+i)%251)
	}
	second := t.mr.Remote()
	second.Addr += slotSize
	sends := []hw.SendWR{
		{Op: hw.OpWrite, SGL: slot(0), Remote: second},
		{Op: hw.OpRead, SGL: slot(2), Remote: second},
		{Op: hw.OpSendImm, SGL: slot(2), Imm: uint32(size), Flags: hw.Fence},
	}
	if size <= t.qp.Config().Inline {
		sends[0].Flags = hw.Inline
	}

	errArm := t.cq.Arm(false)
	_, errRecv := t.qp.PostRecv([]hw.RecvWR{{SGL: slot(3)}})
	_, errSend := t.qp.PostSend(sends)
	if err := cmp.Or(errArm, errRecv, errSend); err != nil {
		return err
	}
	if err := t.waitForCompletions(size); err != nil {
		return err
	}
	if !bytes.Equal(received, sent) {
		return errors.New("the received data differs from the sent data")
	}
	return t.waitForEvent()
}

func (t *test) waitForCompletions(size int) error {
	deadline := time.Now().Add(t.timeout)
	var completions [requestCount]hw.Completion
	for count := 0; count < requestCount; runtime.Gosched() {
		expired := time.Now().After(deadline)
		n, err := t.cq.Poll(completions[count:])
		if err != nil {
			return err
		}
		if count += n; expired && count < requestCount {
			return fmt.Errorf("%w: %d of %d requests have completed", hw.ErrTimeout, count, requestCount)
		}
	}
	var flushed error // returned only if no completion has the original error
	for _, c := range completions {
		switch {
		case c.Status == hw.Flushed:
			flushed = c.Err()
		case c.Status != hw.Success:
			return c.Err()
		case c.Op.IsRecv() && (c.Len != uint32(size) || c.Imm != uint32(size)):
			return fmt.Errorf("the receive has length %d and immediate %d, expected %d for both", c.Len, c.Imm, size)
		}
	}
	return flushed
}

func (t *test) waitForEvent() error {
	timeout := time.After(t.timeout)
	for t.device.NextEvent() != (hw.Event{Kind: hw.EventCompletion, Num: t.cq.Num()}) {
		select {
		case <-t.device.Notify():
		case <-timeout:
			return fmt.Errorf("%w: the armed CQ raised no event", hw.ErrTimeout)
		}
	}
	return nil
}
