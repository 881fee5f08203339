package mad_test

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// readKernelMADs returns the MADs that Linux sent in the named capture.
func readKernelMADs(tb testing.TB, name string) (mads []*mad.MAD) {
	tb.Helper()
	file := assert.Must(os.Open("../wire/capture/testdata/soft-roce/" + name))(tb)
	defer func() { assert.OK(tb, file.Close()) }()
	reader := assert.Must(pcapgo.NewReader(file))(tb)
	for {
		data, _, err := reader.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return mads
		}
		var f wire.Frame
		if assert.Must(f.Parse(hw.Ethernet, data))(tb); f.Header.DestQPN == 1 {
			mads = append(mads, assert.Must(mad.Parse(f.Payload))(tb))
		}
	}
}

// The expected values are tshark's decoding of the same frames, except for the flow label
// and the rate, which tshark 4.0 reads from the wrong bytes.
func TestCMMessagesMatchLinux(t *testing.T) {
	client, server := netip.MustParseAddrPort("10.77.0.12:46773"), netip.MustParseAddrPort("10.77.0.11:7174")
	req := &mad.REQ{
		ID:   0xcaa7c914,
		GUID: 0x007700fffe000012, QPN: 0x11, PSN: 0x1ea7d8, ResponderResources: 1, InitiatorDepth: 1, RNRRetries: 7,
		Type: hw.RC, Retries: 7, PKey: 0xffff, MTU: 1024, RemoteTimeout: 20, LocalTimeout: 20, CMRetries: 15,
		Path: mad.CMPath{
			LocalLID: 0xffff, RemoteLID: 0xffff, LocalGID: client.Addr().As16(), RemoteGID: server.Addr().As16(),
			FlowLabel: 0x63bf1, HopLimit: 64, ACKTimeout: 19,
		},
	}
	req.SetAddrs(client, server)
	ids := mad.IDs{Local: req.ID, Remote: 0x15a0db77}
	rep := &mad.REP{
		Local: ids.Remote, Remote: ids.Local, ACKDelay: 15,
		GUID: 0x007700fffe000011, QPN: 0x11, PSN: 0xc1b3dd, ResponderResources: 1, InitiatorDepth: 1, RNRRetries: 7,
	}
	expected := []mad.Payload{req, rep, &mad.RTU{IDs: ids}, &mad.DREQ{IDs: ids, RemoteQPN: 0x11}, &mad.DREP{Local: ids.Remote, Remote: ids.Local}}
	mads := readKernelMADs(t, "rping.pcap")
	assert.Equal(t, "messages", len(mads), len(expected))
	for i, m := range mads {
		assert.Equal(t, "message", assert.Must(mad.ParseCM(m))(t), expected[i])
		assert.Equal(t, "bytes", mad.NewCM(m.Header().TID, expected[i]), m)
	}

	m := readKernelMADs(t, "cm-reject-no-listener.pcap")[1]
	rej := assert.Must(mad.ParseCM(m))(t).(*mad.REJ)
	assert.Equal(t, "reason", rej.Reason, hw.RejectNoListener)
	assert.Equal(t, "bytes", mad.NewCM(m.Header().TID, rej), m)
}

func TestRequestAddresses(t *testing.T) {
	var req mad.REQ
	for _, pair := range [][2]string{{"[fd00::1]:1", "[fd00::2]:65535"}, {"10.0.0.1:40000", "10.0.0.2:4420"}} {
		expected := [2]netip.AddrPort{netip.MustParseAddrPort(pair[0]), netip.MustParseAddrPort(pair[1])}
		req.SetAddrs(expected[0], expected[1])
		from, to, err := req.Addrs()
		assert.OK(t, err)
		assert.Equal(t, "addresses", [2]netip.AddrPort{from, to}, expected)
	}
	assert.Equal(t, "service ID", req.ServiceID, 0x01061144)
	req.PrivateData[1] = 5 << 4
	_, _, err := req.Addrs()
	assert.Error(t, err, hw.ErrInvalid, "IP version 5")
	req.ServiceID = 0x013f1144
	_, _, err = req.Addrs()
	assert.Error(t, err, hw.ErrInvalid, "port space")
}

func FuzzParse(f *testing.F) {
	for _, m := range append(readKernelMADs(f, "rping.pcap"), mad.NewCM(1, new(mad.MRA)), mad.NewCM(1, new(mad.REJ))) {
		f.Add(m[:])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := mad.Parse(b)
		if err != nil {
			return
		}
		assert.Equal(t, "header after a round trip", mad.New(m.Header()).Header(), m.Header())
		assert.Equal(t, "the response's OUI", m.Response(0).OUI(), m.OUI())
		for _, attribute := range []mad.Payload{new(mad.NodeInfo), new(mad.PortInfo), new(mad.PortCounters)} {
			m.Read(attribute)
		}
		message, err := mad.ParseCM(m)
		if err != nil {
			return
		}
		assert.Equal(t, "message after a round trip", assert.Must(mad.ParseCM(mad.NewCM(0, message)))(t), message)
		if req, ok := message.(*mad.REQ); ok {
			if from, to, err := req.Addrs(); err == nil {
				assert.Equal(t, "address length", from.Addr().BitLen(), to.Addr().BitLen())
			}
		}
	})
}
