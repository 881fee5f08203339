package agent

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A transaction is a request that is waiting for its response.
type transaction struct {
	destination hw.Path
	response    chan Message
}

// matchesSource reports whether source is the port that the request was sent to.
func (t transaction) matchesSource(source hw.Path) bool {
	if t.destination.Global && source.Global {
		return source.DGID == t.destination.DGID
	}
	return source.DLID == t.destination.DLID || t.destination.DLID == ibproto.PermissiveLID
}

// Request sends m with a new transaction ID, and returns the destination port's response,
// whatever its status. It fails with [hw.ErrTimeout] if the last attempt gets no response.
// A zero retry means 4 attempts of 500 ms each. If ctx has already ended, nothing is sent.
func (a *Agent) Request(ctx context.Context, m *mad.MAD, to mad.Address, retry mad.Retry) (Message, error) {
	if retry == (mad.Retry{}) {
		retry = mad.Retry{Timeout: 500 * time.Millisecond, Retries: 3}
	}
	request, header := *m, m.Header()
	switch {
	case retry.Timeout <= 0 || retry.Retries < 0:
		return Message{}, fmt.Errorf("%w: retry is %+v, expected a positive Timeout and non-negative Retries", hw.ErrInvalid, retry)
	case header.Method.IsResponse():
		return Message{}, fmt.Errorf("%w: method %#x is a response: use Send", hw.ErrInvalid, header.Method)
	case ctx.Err() != nil:
		return Message{}, context.Cause(ctx)
	}
	tid, response := a.addTransaction(to.Path)
	defer a.removeTransaction(tid)
	header.TID = uint64(tid)
	request.SetHeader(header)

	timeouts := time.NewTicker(retry.Timeout)
	defer timeouts.Stop()
	err := a.sendMAD(&request, to, retry)
	for attemptCount := 1; err == nil; attemptCount++ {
		select {
		case message := <-response:
			return message, nil
		case <-ctx.Done():
			err = context.Cause(ctx)
		case <-a.done:
			err = errClosed
		case <-timeouts.C:
			if attemptCount > retry.Retries {
				return Message{}, fmt.Errorf("%w: no response to %d attempts of %v", hw.ErrTimeout, attemptCount, retry.Timeout)
			}
			err = a.transport.Resend(&request, to)
		}
	}
	return Message{}, err
}

// addTransaction allocates an unused transaction ID, at random so that it is hard to guess.
func (a *Agent) addTransaction(destination hw.Path) (tid uint32, response chan Message) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for tid = rand.Uint32(); a.transactions[tid].response != nil; {
		tid++
	}
	response = make(chan Message, 1)
	a.transactions[tid] = transaction{destination, response}
	return tid, response
}

func (a *Agent) removeTransaction(tid uint32) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.transactions, tid)
}
