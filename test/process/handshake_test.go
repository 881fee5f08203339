package process

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// A Hello is a shm handshake message, sent without an engine.
type Hello struct {
	Address string
	Data    []byte
}

// SendHello sends hello to a port's socket, and returns everything that it receives until the
// port closes the socket.
func (*Node) SendHello(hello Hello, reply *[]byte) error {
	conn, err := net.Dial("unixpacket", hello.Address)
	if err == nil {
		*reply = exchange(conn, hello.Data)
	}
	return err
}

// ListenAsPort listens on a port's address, and sends hello to the first client.
func (n *Node) ListenAsPort(hello Hello, _ *None) error {
	listener, err := net.Listen("unixpacket", hello.Address)
	if err != nil {
		return err
	}
	go func() {
		if conn, err := listener.Accept(); err == nil {
			n.helloReplies <- exchange(conn, hello.Data)
		}
		_ = listener.Close() // Nothing is buffered in it.
	}()
	return nil
}

// GetReceivedBytes returns everything that the client of ListenAsPort sent.
func (n *Node) GetReceivedBytes(_ None, data *[]byte) error {
	*data = <-n.helloReplies
	return nil
}

// exchange ignores errors, because a rejection can appear as EOF, EPIPE or ECONNRESET.
func exchange(conn net.Conn, data []byte) []byte {
	_, _ = conn.Write(data)
	reply, _ := io.ReadAll(conn)
	_ = conn.Close()
	return reply
}

// otherVersion is a version of the shm protocol that will never exist.
const otherVersion = 987654321

// makeHello returns the start of a handshake in otherVersion, for a port of this user.
func makeHello(device string, lid hw.LID) Hello {
	address := fmt.Sprintf("@dpeng/%d/%s/%d", os.Geteuid(), strings.TrimPrefix(device, "shm:"), lid)
	return Hello{address, binary.LittleEndian.AppendUint32(nil, otherVersion)}
}

// withOtherLID returns an endpoint at another LID.
func withOtherLID(e hw.Endpoint) hw.Endpoint {
	e.LID = e.LID%0x1000 + 1
	return e
}

func TestOtherProtocolVersionIsRejected(t *testing.T) {
	device := enginetest.NewShmDeviceName()
	ours, other := openChild(t, device, options{}), startChild(t, options{})
	expectRejection := func(line string, reply []byte) {
		t.Helper()
		if len(reply) < 4 {
			t.Fatalf("the peer received %x, expected at least the 4 bytes of a version", reply)
		}
		ours.waitForLog(line, fmt.Sprintf("version is %d", otherVersion), fmt.Sprintf("ours is %d", binary.LittleEndian.Uint32(reply)))
	}

	expectRejection("rejected a peer", call[[]byte](other, "SendHello", makeHello(device, ours.endpoint.LID)))

	remote := withOtherLID(ours.endpoint)
	call[None](other, "ListenAsPort", makeHello(device, remote.LID))
	// The rejection may fail the QP before Connect has moved it to RTS.
	if _, err := tryCall[None](ours, "Connect", remote); err != nil && !strings.Contains(err.Error(), "from ERROR") {
		t.Fatal(err)
	}
	expectRejection("dropped a peer", call[[]byte](other, "GetReceivedBytes", None{}))
	ours.waitForState(hw.StateError)
}

func TestOtherUserIsRejected(t *testing.T) {
	assert.SkipUnless(t, "root, to start a child as another user", os.Geteuid() == 0)
	const nobody, cause = 65534, "belongs to user 65534"
	device := enginetest.NewShmDeviceName()
	ours, other := openChild(t, device, options{}), startChild(t, options{user: &syscall.Credential{Uid: nobody, Gid: nobody}})

	assert.Equal(t, "bytes sent to a client", len(call[[]byte](other, "SendHello", makeHello(device, ours.endpoint.LID))), 0)
	ours.waitForLog("rejected a peer", cause)

	remote := withOtherLID(ours.endpoint)
	call[None](other, "ListenAsPort", makeHello(device, remote.LID))
	if _, err := tryCall[None](ours, "Connect", remote); !strings.Contains(fmt.Sprint(err), cause) {
		t.Errorf("Connect returned %v, expected an error naming %q", err, cause)
	}
	assert.Equal(t, "bytes sent to a listener", len(call[[]byte](other, "GetReceivedBytes", None{})), 0)
	assert.Equal(t, "mappings", len(ours.listMappings()), 0)
}
