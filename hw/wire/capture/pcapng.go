package capture

import (
	"fmt"
	"io"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/pcapgo"
)

// maxMetadataSize limits the bytes of interface and name resolution blocks, which pcapgo
// keeps in memory, plus the bytes of the current record.
const maxMetadataSize = 16 << 20

var errMetadataLimit = fmt.Errorf("a record plus the file's interface and name blocks exceed the limit of %d MiB", maxMetadataSize>>20)

// A pcapng reads records in bounded memory.
type pcapng struct {
	records *pcapgo.NgReader
	input   io.LimitedReader
}

func openPcapng(r io.Reader) (_ *pcapng, err error) {
	p := &pcapng{input: io.LimitedReader{R: r, N: maxMetadataSize}}
	p.records, err = pcapgo.NewNgReader(&p.input, pcapgo.NgReaderOptions{WantMixedLinkType: true}) //nolint:forbidigo // The library's name.
	return p, err
}

// ZeroCopyReadPacketData reads one record. The bytes read count against maxMetadataSize
// permanently only if they added an interface or a name.
func (p *pcapng) ZeroCopyReadPacketData() ([]byte, gopacket.CaptureInfo, error) {
	remaining, metadataCounts := p.input.N, p.metadataCounts()
	data, info, err := p.records.ZeroCopyReadPacketData()
	if p.input.N == 0 {
		return nil, info, errMetadataLimit
	}
	if p.metadataCounts() == metadataCounts {
		p.input.N = remaining
	}
	return data, info, err
}

func (p *pcapng) metadataCounts() [2]int { return [2]int{p.records.NInterfaces(), p.records.NNames()} }
