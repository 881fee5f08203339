package baseline

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/sync/errgroup"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/hw"
)

// callerCount is the number of goroutines that read concurrently in a [Blocking]
// row. Each has its own block in the client and in the server.
const callerCount = 64

// measureReadRate calls read from callerCount goroutines for d, at least once in
// each, and returns the total calls per second.
func measureReadRate(d time.Duration, read func(caller int) error) (float64, error) {
	var (
		group     errgroup.Group
		callCount atomic.Int64
		expired   atomic.Bool
	)
	start := time.Now()
	defer time.AfterFunc(d, func() { expired.Store(true) }).Stop()
	for caller := range callerCount {
		group.Go(func() (err error) {
			n := int64(0)
			for ; err == nil && (n == 0 || !expired.Load()); n++ {
				err = read(caller)
			}
			callCount.Add(n)
			return err
		})
	}
	err := group.Wait()
	return float64(callCount.Load()) / time.Since(start).Seconds(), err
}

// serveBlocking accepts one connection and sends it the region of the blocks to read.
func (w workload) serveBlocking(ctx context.Context, e *engine.Engine, control net.Conn) error {
	blocks, err := e.Alloc(callerCount*w.Size, hw.RemoteRead)
	if err != nil {
		return err
	}
	l, err := blocking.Listen(e, ":0")
	if err != nil {
		return err
	}
	if err := sendAddress(control, e, l.Addr()); err != nil {
		return err
	}
	conn, err := l.Accept(ctx)
	if err != nil {
		return err
	}
	region, _ := blocking.RegionOf(blocks).MarshalBinary()
	err = conn.Send(ctx, region)
	<-conn.Done()
	return err
}

func (w workload) runBlockingClient(ctx context.Context, e *engine.Engine, address string, d time.Duration) (float64, error) {
	blocks, err := e.Alloc(callerCount*w.Size, hw.LocalWrite)
	if err != nil {
		return 0, err
	}
	conn, err := blocking.Dial(ctx, e, address)
	if err != nil {
		return 0, err
	}
	var region blocking.Region
	message := make([]byte, blocking.RegionSize)
	if _, err := conn.Recv(ctx, message); err != nil {
		return 0, err
	}
	if err := region.UnmarshalBinary(message); err != nil {
		return 0, err
	}
	rate, err := measureReadRate(d, func(caller int) error {
		return conn.Read(ctx, blocks.SGE(caller*w.Size, w.Size), region.Add(caller*w.Size))
	})
	return rate, errors.Join(err, conn.Close())
}

// serveTCPReads accepts one connection per caller, and responds to each 8-byte block
// index with the content of that block.
func (w workload) serveTCPReads(control net.Conn) error {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	if err := sendAddress(control, nil, l.Addr().(*net.TCPAddr).AddrPort()); err != nil {
		return err
	}
	var group errgroup.Group
	blocks := allocTouched(callerCount * w.Size)
	for range callerCount {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		group.Go(func() (err error) {
			for request := make([]byte, 8); err == nil; {
				if _, err = io.ReadFull(conn, request); err == nil {
					_, err = conn.Write(blocks[int(binary.BigEndian.Uint64(request)%callerCount)*w.Size:][:w.Size])
				}
			}
			return closeOnEOF(conn, err)
		})
	}
	return group.Wait()
}

func (w workload) runTCPReadClient(address netip.AddrPort, d time.Duration) (rate float64, err error) {
	var (
		conns    [callerCount]*net.TCPConn
		requests [callerCount][]byte
	)
	for i := range conns {
		if conns[i], err = net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(address)); err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, conns[i].Close()) }()
		requests[i] = binary.BigEndian.AppendUint64(nil, uint64(i))
	}
	blocks := allocTouched(callerCount * w.Size)
	return measureReadRate(d, func(caller int) error {
		_, err := conns[caller].Write(requests[caller])
		if err == nil {
			_, err = io.ReadFull(conns[caller], blocks[caller*w.Size:][:w.Size])
		}
		return err
	})
}
