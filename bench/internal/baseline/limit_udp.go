package baseline

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/spin"
)

const (
	maxBatchPackets = 32       // per system call
	maxBatchBytes   = 60 << 10 // per system call
	// lossTimeout bounds the wait for a datagram, since nothing is retransmitted.
	lossTimeout = 10 * time.Second
)

// newUDPLimitRunner returns a runner for the minimum work that row requires with
// RoCEv2 on loopback: a copy and a CRC-32 on each side, and one system call per GSO
// batch. Flow control uses a counter in memory and sends no packets.
func newUDPLimitRunner(row Row, cpus CPUs) runner {
	return func(_ context.Context, d time.Duration) (sample float64, err error) {
		payloadSize := min(row.Size, wire.MaxPayloadSize)
		client, server, err := newUDPPair(payloadSize)
		if err != nil {
			return 0, err
		}
		var clientErr, serverErr error
		consumed := new(counter)
		err = runOnPinnedThreads(cpus, func() {
			if row.Test.IsLatency() {
				sample, clientErr = measureOneWayLatency(d, 1, client.roundTrip)
			} else {
				sample, clientErr = client.measureRate(d, consumed)
				sample *= float64(payloadSize) / float64(row.Size)
			}
			clientErr = errors.Join(clientErr, client.send(0))
		}, func() {
			defer consumed.Store(stopped)
			serverErr = server.serve(row.Test.IsLatency(), consumed)
		})
		return sample, errors.Join(err, clientErr, serverErr, unix.Close(client.fd), unix.Close(server.fd))
	}
}

// A udpEndpoint is a connected, non-blocking socket for packets of one size.
type udpEndpoint struct {
	fd         int
	packetSize int    // BTH, payload and CRC
	window     int64  // packets that are certain to fit in the peer's receive buffer
	payload    []byte // the application buffer, of one payload
	batch      []byte
}

func newUDPPair(payloadSize int) (a, b *udpEndpoint, err error) {
	if a, err = newUDPEndpoint(payloadSize); err != nil {
		return nil, nil, err
	}
	if b, err = newUDPEndpoint(payloadSize); err != nil {
		return nil, nil, errors.Join(err, unix.Close(a.fd))
	}
	if err = errors.Join(a.connect(b), b.connect(a)); err != nil {
		return nil, nil, errors.Join(err, unix.Close(a.fd), unix.Close(b.fd))
	}
	return a, b, nil
}

func newUDPEndpoint(payloadSize int) (*udpEndpoint, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("UDP socket: %w", err)
	}
	e := &udpEndpoint{fd: fd, packetSize: wire.MinPacketSize + payloadSize, payload: allocTouched(payloadSize)}
	e.batch = allocTouched(min(maxBatchPackets, maxBatchBytes/e.packetSize) * e.packetSize)
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT, e.packetSize),
		unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 4<<20),
		unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	receiveBufferSize, getErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	if err = errors.Join(err, getErr); err != nil {
		return nil, errors.Join(fmt.Errorf("UDP socket with offloads: %w", err), unix.Close(fd))
	}
	// The kernel charges a batch to SO_RCVBUF at more than its length, and releases the charge late.
	e.window = int64(max(1, receiveBufferSize/(3*len(e.batch))) * e.packetsPerBatch())
	return e, nil
}

func (e *udpEndpoint) packetsPerBatch() int { return len(e.batch) / e.packetSize }

func (e *udpEndpoint) connect(baseline *udpEndpoint) error {
	addr, err := unix.Getsockname(baseline.fd)
	if err != nil {
		return err
	}
	return unix.Connect(e.fd, addr)
}

// send sends n packets in one call. With n == 0 it sends an empty datagram, which stops the peer.
func (e *udpEndpoint) send(n int) error {
	for i := range n {
		packet := e.batch[i*e.packetSize:][:e.packetSize]
		end := wire.BTHSize + copy(packet[wire.BTHSize:], e.payload)
		binary.LittleEndian.PutUint32(packet[end:], crc32.ChecksumIEEE(packet[:end]))
	}
	_, err := retryUntilReady(unix.Write, e.fd, e.batch[:n*e.packetSize])
	return err
}

// receive reads and verifies one batch, and returns its packet count.
func (e *udpEndpoint) receive() (int, error) {
	size, err := retryUntilReady(unix.Read, e.fd, e.batch)
	if err != nil {
		return 0, err
	}
	for i := range size / e.packetSize {
		packet, end := e.batch[i*e.packetSize:][:e.packetSize], e.packetSize-wire.ICRCSize
		if actual, expected := binary.LittleEndian.Uint32(packet[end:]), crc32.ChecksumIEEE(packet[:end]); actual != expected {
			return 0, fmt.Errorf("UDP packet %d of the batch has CRC %#08x, expected %#08x", i, actual, expected)
		}
		copy(e.payload, packet[wire.BTHSize:])
	}
	return size / e.packetSize, nil
}

// retryUntilReady repeats a read or write while it returns EAGAIN, for up to lossTimeout.
func retryUntilReady(call func(int, []byte) (int, error), fd int, b []byte) (int, error) {
	const triesPerYield = 256
	var since time.Time
	for tries := 1; ; tries++ {
		n, err := call(fd, b)
		switch {
		case !errors.Is(err, unix.EAGAIN):
			return n, err
		case tries%triesPerYield != 0:
		case since.IsZero():
			since = time.Now()
		case time.Since(since) > lossTimeout:
			return 0, fmt.Errorf("UDP socket was not ready within %v", lossTimeout)
		default:
			new(spin.Yielder).Yield() // The other thread is not running.
		}
	}
}

func (e *udpEndpoint) roundTrip() error {
	err := e.send(1)
	if err == nil {
		_, err = e.receive()
	}
	return err
}

// measureRate sends for d, and returns the packets per second up to the time that
// the server has consumed the last one.
func (e *udpEndpoint) measureRate(d time.Duration, consumed *counter) (float64, error) {
	var sent int64
	start := time.Now()
	for batch := e.packetsPerBatch(); time.Since(start) < d; sent += int64(batch) {
		if consumed.waitFor(sent+int64(batch)-e.window) == stopped {
			break
		}
		if err := e.send(batch); err != nil {
			return 0, err
		}
	}
	return float64(consumed.waitFor(sent)) / time.Since(start).Seconds(), nil
}

// serve echoes packets or counts them, until it receives an empty datagram.
func (e *udpEndpoint) serve(echo bool, consumed *counter) error {
	for {
		n, err := e.receive()
		if n == 0 {
			return err
		}
		if !echo {
			consumed.Add(int64(n))
		} else if err := e.send(n); err != nil {
			return err
		}
	}
}
