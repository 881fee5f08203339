package hostlist

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestParseExpandsListsAndRejectsInvalidEntries(t *testing.T) {
	for list, expected := range map[string]string{
		"a,B , c":                       "[a b c]",
		"n[08-10,3],m[1-2]x[1-2]":       "[n08 n09 n10 n3 m1x1 m1x2 m2x1 m2x2]",
		"10.0.0.[1-2]:2000 fd00::1":     "[10.0.0.1:2000 10.0.0.2:2000 fd00::1]",
		"[fd00::1]:2000,[fd00::2]":      "[[fd00::1]:2000 fd00::2]",
		"a slots=4 # b\r\na\r\n\r\nc\r": "[a c]",
		"a:18516\u00a0a":                "[a]",
		"a\nb:4":                        `line 2: "b:4": expected a TCP port from 1024`,
		"./hosts":                       "write @FILE",
		"10.0.0.256":                    "not a host name or address",
		"0.0.0.0":                       "not a unicast address",
		"n[3-1]":                        "not a range",
		"n[1-4000000000]":               "limit of 4096",
		"n[1,1][1,1][1-4096]":           "limit of 4096",
		"# none":                        "empty",
	} {
		hosts, err := Parse(list, 0)
		if actual := fmt.Sprint(hosts); actual != expected && (err == nil || !strings.Contains(err.Error(), expected)) {
			t.Errorf("%q: hosts %s and error %v, expected %s", list, actual, err, expected)
		}
	}
}

func TestLoadReadsUTF16File(t *testing.T) {
	path := filepath.Join(t.TempDir(), "hosts")
	assert.OK(t, os.WriteFile(path, []byte("\xff\xfea\x00\n\x00b\x00"), 0o600))
	assert.Equal(t, "hosts", assert.Must(Load("@"+path, 2000))(t), []Host{{"a", 2000}, {"b", 2000}})
}

func TestParseHostAcceptsFormattedPrivilegedDefaultPort(t *testing.T) {
	host := assert.Must(Parse("a", 999))(t)[0]
	assert.Equal(t, "host", assert.Must(ParseHost(host.String()))(t), Host{"a", 999})
}

func FuzzParseRoundTrip(f *testing.F) {
	f.Add("n[08-10,3]:2000 slots=1\n[fd00::1]:2000 # c")
	f.Fuzz(func(t *testing.T, list string) {
		if hosts, err := Parse(list, 0); err == nil {
			assert.Equal(t, "reparsed hosts", assert.Must(Parse(strings.Join(Format(hosts), ","), 0))(t), hosts)
		}
	})
}
