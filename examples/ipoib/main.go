// Ipoib bridges a TUN interface to a peer over a UD QP, and offloads checksums to the
// HCA. It needs CAP_NET_ADMIN.
//
//	ipoib -d udp:10.0.0.1 -addr 192.168.77.1/24 -listen :7471
//	ipoib -d udp:10.0.0.2 -addr 192.168.77.2/24 10.0.0.1:7471
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

type options struct {
	engine          engine.Config
	name, addr      string // of the interface
	peer            string
	listen          bool
	verifyChecksums bool
}

func main() {
	var o options
	flag.StringVar(&o.engine.Device, "d", "shm", "the RDMA `device`")
	flag.StringVar(&o.engine.Format, "format", "", "the software HCA's ring `format`: mlx5, mlx4 or mthca")
	flag.StringVar(&o.name, "tun", "ipoib0", "`name` of the new interface")
	flag.StringVar(&o.addr, "addr", "", "the interface's `address`, with a prefix length")
	flag.BoolVar(&o.listen, "listen", false, "listen on HOST:PORT instead of dialing it")
	flag.BoolVar(&o.verifyChecksums, "verify-checksums", false, "make the kernel verify checksums that the HCA has already verified")
	flag.Parse()
	if o.peer = flag.Arg(0); flag.NArg() != 1 || o.addr == "" {
		fmt.Fprintln(os.Stderr, "usage: ipoib -addr ADDRESS [flags] HOST:PORT")
		flag.PrintDefaults()
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, o)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

// run bridges packets until ctx is canceled or the peer disconnects.
func run(ctx context.Context, o options) (err error) {
	e, err := engine.Open(o.engine)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.Close(context.WithoutCancel(ctx))) }()
	if !e.Info().Caps.Has(hw.CapChecksums) {
		return fmt.Errorf("%s has no checksum offload", e.Info().Name)
	}

	b, err := newBridge(e, !o.verifyChecksums)
	if err != nil {
		return err
	}
	conn, err := connectPeer(ctx, e, o, b.qp.Num())
	if err != nil {
		return err
	}
	peer, mtu, err := resolveDestination(e, conn)
	if err != nil {
		return err
	}
	tun, err := openTUN(o.name, o.addr, int(mtu)-ipoibSize)
	if err != nil {
		return err
	}
	fmt.Printf("%s is up, with an MTU of %d\n", o.name, int(mtu)-ipoibSize)

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-conn.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	err = b.run(ctx, e, tun, peer)
	fmt.Printf("sent %d packets, %d with a checksum for the HCA to fill in; received %d, %d with csum_ok\n",
		b.sent.Load(), b.offloaded.Load(), b.received.Load(), b.verified.Load())
	if connErr := conn.Err(); !errors.Is(connErr, hw.ErrDisconnected) {
		err = errors.Join(err, connErr)
	}
	return err
}

// connectPeer makes an RC connection, which replaces IPoIB's multicast ARP. It carries the UD
// QP numbers as private data, provides the path, and reports the peer's disconnect.
func connectPeer(ctx context.Context, e *engine.Engine, o options, own hw.QPN) (*engine.Conn, error) {
	cfg := engine.ConnConfig{PrivateData: binary.BigEndian.AppendUint32(nil, uint32(own))}
	if !o.listen {
		return e.DialWith(ctx, o.peer, cfg)
	}
	l, err := e.Listen(o.peer)
	if err != nil {
		return nil, err
	}
	defer l.Close() //nolint:errcheck // Closing a listener loses no data.
	fmt.Printf("listening on %v\n", l.Addr())
	return l.AcceptWith(ctx, cfg)
}

// resolveDestination returns the address of the peer's UD QP, and the path MTU.
func resolveDestination(e *engine.Engine, conn *engine.Conn) (*hw.Dest, hw.MTU, error) {
	_, attr, err := conn.Query()
	if err != nil {
		return nil, 0, err
	}
	data := conn.Peer().PrivateData
	if len(data) < 4 || binary.BigEndian.Uint32(data) == 0 {
		return nil, 0, errors.New("the peer is not ipoib: its private data has no QP number")
	}
	ah, err := e.NewAH(attr.Port, attr.Path)
	return &hw.Dest{AH: ah, QPN: hw.QPN(binary.BigEndian.Uint32(data)), QKey: hw.DefaultQKey}, attr.MTU, err
}
