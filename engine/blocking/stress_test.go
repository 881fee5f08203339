package blocking_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

var (
	stressSeed      = flag.Uint64("seed", 1, "seed of TestRandomDeadlinesAndCloseCorruptNothing")
	stressCallCount = flag.Int("call-count", 40, "calls by each of its workers before the Close")
)

const (
	// poisonByte fills a buffer while no call uses it. It never occurs in the data.
	poisonByte = 0xff

	workerCount = 12
	// The first largeWorkerCount workers transfer more than a connection posts at once.
	largeWorkerCount, largeSize, smallSize = 2, 5 << 20, 64 << 10

	messageHeaderSize = 5 // the worker's index, and a sequence number
)

// errMismatch marks wrong data, as opposed to the failure of a call.
var errMismatch = errors.New("data mismatch")

// getStressData returns the bytes of which every transfer uses a slice.
var getStressData = sync.OnceValue(func() []byte {
	return bytes.ReplaceAll(assert.RandomBytes(1, largeSize+smallSize), []byte{poisonByte}, []byte{0})
})

func fillWithPoison(p []byte) {
	for filled := copy(p, []byte{poisonByte}); filled < len(p); {
		filled += copy(p[filled:], p[:filled])
	}
}

func checkPoison(name string, p []byte) error {
	if changed := len(p) - bytes.Count(p, []byte{poisonByte}); changed > 0 {
		return fmt.Errorf("%w: %d bytes of %s changed after it was released", errMismatch, changed, name)
	}
	return nil
}

// withRandomTimeout returns a context that expires after 1 µs to 16 ms, or one time in
// four, only with ctx.
func withRandomTimeout(ctx context.Context, random *rand.Rand) (context.Context, context.CancelFunc) {
	if random.IntN(4) == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, time.Microsecond<<random.IntN(15))
}

// A stressWorker makes random calls on its own buffers, region and counter, so it can
// predict every byte.
type stressWorker struct {
	index  int
	random *rand.Rand
	conn   *blocking.Conn

	local        hw.SGE
	unregistered []byte
	remoteMR     hw.MR
	counter      hw.Remote

	expected        []byte // the content of remoteMR
	expectedCounter uint64
	postedMessages  uint32 // the sequence number of the next message
	ackedMessages   uint32 // the messages that must have been received
}

func newStressWorker(t *testing.T, index int, a, b endpoint) *stressWorker {
	t.Helper()
	size := smallSize
	if index < largeWorkerCount {
		size = largeSize
	}
	w := &stressWorker{
		index: index, random: rand.New(rand.NewPCG(*stressSeed, uint64(index))), conn: a.Conn,
		local: assert.Must(a.engine.Alloc(size, hw.LocalWrite))(t).SGE(0, size), unregistered: make([]byte, size),
		counter: b.mr.Remote().Add(8 * index), expected: make([]byte, size),
	}
	if index%2 == 0 { // On shm, the requester copies to Alloc memory and the responder to Register memory.
		w.remoteMR = assert.Must(b.engine.Alloc(size, hw.FullAccess))(t)
	} else {
		w.remoteMR = assert.Must(b.engine.Register(make([]byte, size), hw.FullAccess))(t)
	}
	fillWithPoison(w.local.Buf)
	fillWithPoison(w.unregistered)
	return w
}

// runCall makes one call with a random timeout, and returns its error or a mismatch.
func (w *stressWorker) runCall(ctx context.Context) error {
	if err := w.checkBuffers(); err != nil {
		return err
	}
	length, isStaged := 1+w.random.IntN(len(w.expected)), w.random.IntN(3) == 0
	callCtx, cancel := withRandomTimeout(ctx, w.random)
	defer cancel()
	switch w.random.IntN(6) {
	case 0, 1:
		return w.write(ctx, callCtx, length, isStaged)
	case 2, 3:
		return w.read(callCtx, length, isStaged, func(actual []byte) bool { return bytes.Equal(actual, w.expected[:length]) })
	case 4:
		return w.send(callCtx)
	}
	return w.fetchAdd(callCtx)
}

func (w *stressWorker) checkBuffers() error {
	return errors.Join(checkPoison("the registered buffer", w.local.Buf), checkPoison("the unregistered buffer", w.unregistered))
}

func (w *stressWorker) read(ctx context.Context, length int, isStaged bool, isExpected func([]byte) bool) (err error) {
	buffer := w.local.Buf[:length]
	if isStaged {
		buffer = w.unregistered[:length]
		_, err = w.conn.Memory(ctx, blocking.RegionOf(w.remoteMR)).ReadAt(buffer, 0)
	} else {
		err = w.conn.Read(ctx, hw.SGE{Buf: buffer, LKey: w.local.LKey}, w.remoteMR.Remote())
	}
	if err == nil && !isExpected(buffer) {
		err = fmt.Errorf("%w: read of %d bytes, isStaged %v", errMismatch, length, isStaged)
	}
	fillWithPoison(buffer)
	return err
}

// write reads the region back within ctx if the outcome of the write is unknown.
func (w *stressWorker) write(ctx, callCtx context.Context, length int, isStaged bool) (err error) {
	data, buffer, written := getStressData()[w.random.IntN(smallSize):][:length], w.local.Buf[:length], 0
	if isStaged {
		buffer = w.unregistered[:length]
		copy(buffer, data)
		written, err = w.conn.Memory(callCtx, blocking.RegionOf(w.remoteMR)).WriteAt(buffer, 0)
	} else {
		copy(buffer, data)
		if err = w.conn.Write(callCtx, hw.SGE{Buf: buffer, LKey: w.local.LKey}, w.remoteMR.Remote()); err == nil {
			written = length
		}
	}
	fillWithPoison(buffer)
	copy(w.expected, data[:written])
	if !errors.Is(err, blocking.ErrOutcomeUnknown) {
		return err
	}
	readErr := w.read(ctx, length, false, func(actual []byte) bool {
		prefixLength := countCommonPrefix(actual, data)
		copy(w.expected, data[:prefixLength])
		return bytes.Equal(actual, w.expected[:length])
	})
	if readErr != nil {
		return readErr
	}
	return err
}

func countCommonPrefix(a, b []byte) (n int) {
	for step := 1 << 16; step > 0; step >>= 4 {
		for n+step <= len(a) && bytes.Equal(a[n:n+step], b[n:n+step]) {
			n += step
		}
	}
	return n
}

func getMessageBody(workerIndex int, sequence uint32) []byte {
	offset := (workerIndex*331 + int(sequence)*97) % smallSize
	return getStressData()[offset:][:offset%(window/2-messageHeaderSize)]
}

func (w *stressWorker) send(ctx context.Context) error {
	message := binary.BigEndian.AppendUint32(append(w.unregistered[:0], byte(w.index)), w.postedMessages)
	message = append(message, getMessageBody(w.index, w.postedMessages)...)
	err := w.conn.Send(ctx, message)
	fillWithPoison(message)
	if err == nil || errors.Is(err, blocking.ErrOutcomeUnknown) {
		w.postedMessages++
	}
	if err == nil {
		w.ackedMessages = w.postedMessages
	}
	return err
}

func (w *stressWorker) fetchAdd(ctx context.Context) error {
	actual, err := w.conn.FetchAdd(ctx, w.counter, 1)
	if err == nil && actual != w.expectedCounter {
		return fmt.Errorf("%w: FetchAdd returned %d, expected %d", errMismatch, actual, w.expectedCounter)
	}
	if err == nil || errors.Is(err, blocking.ErrOutcomeUnknown) {
		w.expectedCounter++
	}
	return err
}

// receiveUntilFailure checks that each worker's messages arrive intact, once and in order.
// It counts them in receivedCounts.
func receiveUntilFailure(ctx context.Context, conn *blocking.Conn, receivedCounts []uint32) error {
	random, buffer := rand.New(rand.NewPCG(*stressSeed, workerCount)), make([]byte, window)
	for {
		callCtx, cancel := withRandomTimeout(ctx, random)
		length, err := conn.Recv(callCtx, buffer)
		if cancel(); errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			continue
		} else if err != nil {
			return err
		}
		index, sequence := int(buffer[0]), binary.BigEndian.Uint32(buffer[1:])
		if index >= workerCount || sequence != receivedCounts[index] || !bytes.Equal(buffer[messageHeaderSize:length], getMessageBody(index, sequence)) {
			return fmt.Errorf("%w: message %d of worker %d, %d bytes", errMismatch, sequence, index, length)
		}
		receivedCounts[index]++
	}
}

// Each worker overwrites its buffer with poisonByte as soon as a call returns, and so does
// the responder with its regions when its Close returns.
func TestRandomDeadlinesAndCloseCorruptNothing(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, client, server string) {
		for name, responderCloses := range map[string]bool{"requester closes": false, "responder closes": true} {
			t.Run(name, func(t *testing.T) {
				ctx, a, b := connect(t, engine.Config{Device: client}, engine.Config{Device: server})
				runStress(ctx, t, a, b, responderCloses)
			})
		}
	})
}

func runStress(ctx context.Context, t *testing.T, a, b endpoint, responderCloses bool) {
	t.Helper()
	workers, receivedCounts := make([]*stressWorker, workerCount), make([]uint32, workerCount)
	for i := range workers {
		workers[i] = newStressWorker(t, i, a, b)
	}
	var (
		running, firstPhase sync.WaitGroup
		canceledAfterPost   atomic.Int32
		errs                = make([]error, workerCount+1) // the last is the receiver's
	)
	stopWorkers := func() error {
		defer running.Wait()
		return errors.Join(a.Close(), b.Close())
	}
	t.Cleanup(func() { _ = stopWorkers() }) // Before the engines free the buffers.
	running.Go(func() { errs[workerCount] = receiveUntilFailure(ctx, b.Conn, receivedCounts) })
	firstPhase.Add(workerCount)
	for i, w := range workers {
		running.Go(func() {
			endFirstPhase := sync.OnceFunc(firstPhase.Done)
			defer endFirstPhase()
			for callCount := 0; errs[i] == nil; callCount++ {
				if callCount == *stressCallCount {
					endFirstPhase()
				}
				if err := w.runCall(ctx); !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
					errs[i] = err
				} else if errors.Is(err, blocking.ErrOutcomeUnknown) {
					canceledAfterPost.Inc()
				}
			}
		})
	}
	firstPhase.Wait()
	assert.OK(t, errors.Join(ctx.Err(), a.Err(), b.Err()))
	assert.Equal(t, "some calls were canceled after their post", canceledAfterPost.Load() > 0, true)

	if responderCloses {
		assert.OK(t, b.Close())
	} else {
		assert.OK(t, a.Close())
		running.Wait() // The receiver runs up to the EOF.
		assert.OK(t, b.Close())
	}
	for _, w := range workers {
		assert.Equal(t, "poison bytes at the responder", bytes.Count(w.remoteMR.Bytes(), []byte{poisonByte}), 0)
		fillWithPoison(w.remoteMR.Bytes())
	}
	running.Wait()

	for i, w := range workers {
		assert.OK(t, errors.Join(w.checkBuffers(), checkPoison("the responder's region", w.remoteMR.Bytes())))
		if !responderCloses {
			assert.Error(t, errs[i], hw.ErrClosed, "")
			assert.Equal(t, "every acknowledged message was received", receivedCounts[i] >= w.ackedMessages, true)
			assert.Equal(t, "only posted messages were received", receivedCounts[i] <= w.postedMessages, true)
		}
	}
	if err := errors.Join(append(errs, ctx.Err())...); errors.Is(err, errMismatch) || ctx.Err() != nil {
		t.Fatal(err)
	}
}
