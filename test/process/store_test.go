package process

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/blocking"
	"github.com/dpeng/dpeng/engine/netconn"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// These calls make a [Node] a small storage server, which a test uses through the public
// API of its own process while it stops, resumes or kills the server.

const (
	storeSize = 8 << 20

	blockingPort = ":7000"
	streamPort   = ":7001"
	actorPort    = ":7002"

	// originalByte fills the buffers that are transferred, and reusedByte replaces it once
	// the application owns a buffer again.
	originalByte, reusedByte = 0xaa, 0x55
	// alternateByte replaces originalByte in every second write of writeAlternately.
	alternateByte = 0xab
)

// StoreRegions are the server's regions: one from Alloc and one from Register.
type StoreRegions struct{ Allocated, Registered blocking.Region }

// ServeStore echoes the messages of each blocking connection, and accepts actor-level ones.
func (n *Node) ServeStore(_ None, regions *StoreRegions) error {
	allocated, allocErr := n.engine.Alloc(storeSize, hw.FullAccess)
	registered, registerErr := n.engine.Register(make([]byte, storeSize), hw.FullAccess)
	listener, listenErr := blocking.Listen(n.engine, blockingPort)
	actorListener, actorErr := n.engine.Listen(actorPort)
	if err := errors.Join(allocErr, registerErr, listenErr, actorErr); err != nil {
		return err
	}
	*regions = StoreRegions{blocking.RegionOf(allocated), blocking.RegionOf(registered)}
	go func() {
		for conn, err := listener.Accept(n.ctx); err == nil; conn, err = listener.Accept(n.ctx) {
			go echoMessages(conn)
		}
	}()
	go func() {
		for _, err := actorListener.Accept(n.ctx); err == nil; {
			_, err = actorListener.Accept(n.ctx)
		}
	}()
	return nil
}

func echoMessages(conn *blocking.Conn) {
	ctx, message := context.Background(), make([]byte, 64)
	for length, err := conn.Recv(ctx, message); err == nil; length, err = conn.Recv(ctx, message) {
		_ = conn.Send(ctx, message[:length]) // The next Recv reports a failure.
	}
}

// WriteUntilFailure dials address, and runs writeAlternately on the region that it receives.
func (n *Node) WriteUntilFailure(address string, _ *None) error {
	ctx, descriptor := context.Background(), make([]byte, blocking.RegionSize)
	conn, err := blocking.Dial(ctx, n.engine, address)
	if err != nil {
		return err
	}
	var region blocking.Region
	if _, err := conn.Recv(ctx, descriptor); err != nil || region.UnmarshalBinary(descriptor) != nil {
		return errors.Join(err, errors.New("no region"))
	}
	source, err := n.engine.Alloc(2*int(region.Len), 0)
	if err != nil {
		return err
	}
	_ = writeAlternately(ctx, conn, source, region) // The peer's Close ends it.
	return conn.Close()
}

// writeAlternately fills region with originalByte and alternateByte in alternation, from
// the two halves of source, until a write fails.
func writeAlternately(ctx context.Context, conn *blocking.Conn, source hw.MR, region blocking.Region) (err error) {
	length := int(region.Len)
	fillBytes(source.Bytes()[:length], originalByte)
	fillBytes(source.Bytes()[length:], alternateByte)
	for i := 0; err == nil; i++ {
		err = conn.Write(ctx, source.SGE(i%2*length, length), region.Remote)
	}
	return err
}

// mapFile maps all of a file, shared and writable.
func mapFile(name string) ([]byte, error) {
	file, err := os.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // The mapping does not need it.
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	return unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

// RegisterFile registers a mapping of a file, which the test can read while the node is
// stopped.
func (n *Node) RegisterFile(name string, region *blocking.Region) error {
	memory, err := mapFile(name)
	if err != nil {
		return err
	}
	mr, err := n.engine.Register(memory, hw.FullAccess)
	if err == nil {
		*region = blocking.RegionOf(mr)
	}
	return err
}

// ReadStream accepts one netconn connection, and counts its bytes up to the EOF.
func (n *Node) ReadStream(_ None, byteCount *int64) error {
	listener, err := netconn.Listen(n.engine, streamPort)
	if err != nil {
		return err
	}
	conn, err := listener.Accept()
	if err == nil {
		*byteCount, err = io.Copy(io.Discard, conn)
	}
	return err
}

func fillBytes(p []byte, value byte) {
	for filled := copy(p, []byte{value}); filled < len(p); {
		filled += copy(p[filled:], p[:filled])
	}
}

func countBytes(p []byte, value byte) int { return bytes.Count(p, []byte{value}) }

// A storeClient is an engine of the test's process, and the server that it uses.
type storeClient struct {
	*engine.Engine
	StoreRegions
	server *child
	device string // the server's
}

func startStore(t *testing.T, clientDevice, serverDevice string) *storeClient {
	t.Helper()
	s := &storeClient{Engine: enginetest.Open(t, engine.Config{Device: clientDevice}), device: serverDevice}
	s.startServer(t)
	return s
}

func (s *storeClient) startServer(t *testing.T) {
	t.Helper()
	server := startChild(t, options{})
	t.Cleanup(server.kill) // It may be stopped.
	call[None](server, "OpenEngine", s.device)
	s.server, s.StoreRegions = server, call[StoreRegions](server, "ServeStore", None{})
}

// formatAddress returns the address of one of the server's ports.
func (s *storeClient) formatAddress(port string) string { return formatHost(s.device) + port }

// dial returns a connection that has carried an echo.
func (s *storeClient) dial(t *testing.T, cfg blocking.Config) *blocking.Conn {
	t.Helper()
	conn := assert.Must(cfg.Dial(assert.Context(t), s.Engine, s.formatAddress(blockingPort)))(t)
	t.Cleanup(func() { _ = conn.Close() }) // Many tests make it lose data.
	expectEcho(t, conn, "first")
	return conn
}

func expectEcho(t *testing.T, conn *blocking.Conn, text string) {
	t.Helper()
	assert.OK(t, conn.Send(assert.Context(t), []byte(text)))
	expectMessage(t, conn, text)
}

func expectMessage(t *testing.T, conn *blocking.Conn, text string) {
	t.Helper()
	message := make([]byte, 64)
	assert.Equal(t, "message", string(message[:assert.Must(conn.Recv(assert.Context(t), message))(t)]), text)
}

// readRegion returns the first length bytes of a region of the server's.
func readRegion(t *testing.T, conn *blocking.Conn, region blocking.Region, length int) []byte {
	t.Helper()
	content := make([]byte, length)
	assert.Must(conn.Memory(assert.Context(t), region).ReadAt(content, 0))(t)
	return content
}
