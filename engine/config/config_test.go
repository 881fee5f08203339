package config_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/config"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const allKeysTOML = `# Tuned on the storage rack.
device = "udp:eth0"
format = "mlx5"
direct = false
pollers = 2
spin = "50us"
batch = 1_024

post_list = 32
signal_every = 8
inline = 0
`

var allSettings = config.Settings{
	Engine: engine.Config{Device: "udp:eth0", Format: "mlx5", Pollers: 2, Spin: 50 * time.Microsecond, Batch: 1024},
	Send:   config.Send{List: 32, SignalEvery: 8, Inline: -1},
}

func TestReadAcceptsEditorVariants(t *testing.T) {
	for variant, text := range map[string]string{
		"unmodified":   allKeysTOML,
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(allKeysTOML, "\n", "\r\n"),
		"UTF-16":       assert.Must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(allKeysTOML))(t),
		"indented":     strings.TrimSpace(strings.ReplaceAll(allKeysTOML, "\n", " # note\n\t")),
		"micro sign":   strings.Replace(allKeysTOML, "50us", "50 µs", 1),
		"round trip":   string(assert.Must(allSettings.TOML())(t)),
	} {
		assert.Equal(t, variant, assert.Must(config.Read(strings.NewReader(text)))(t), allSettings)
	}
}

func TestZeroSpinDisablesBusyPolling(t *testing.T) {
	for _, text := range []string{"spin = 0", `spin = "0s"`} {
		assert.Equal(t, text, assert.Must(config.Read(strings.NewReader(text)))(t).Engine.Spin, -1)
	}
}

func TestErrorsNameFileLineAndValue(t *testing.T) {
	name := filepath.Join(t.TempDir(), "dpeng.toml")
	for line, expected := range map[string]string{
		"poller = 2":          `unknown key "poller", expected one of device,`,
		"[engine]":            `unknown key "engine"`,
		"pollers = 0":         "pollers: value is 0, expected an integer",
		"pollers = 2.0":       "pollers: value is the float 2, expected an integer",
		"pollers = [2]":       "pollers: value is an array, expected an integer",
		"inline = 65537":      "inline: value is 65537, expected at most 65536",
		"pollers =\u00a02":    "column 10 is a no-break space",
		"pollers\u00a0= 2":    "column 8 is a no-break space",
		"pollers = 5000":      "1 to 1024",
		`pollers = "2"`:       "without quotes",
		"pollers.max = 2":     "pollers: value is a table, expected an integer",
		"inline = -1":         "inline: value is -1, expected an integer of at least 0",
		"spin = 200":          "spin: value is 200, expected a duration with its unit",
		`spin = "-1us"`:       `spin: value is "-1us", expected a duration`,
		"spin = 200us":        `in "spin = 200us"`,
		`direct = "yes"`:      `direct: value is "yes", expected true or false`,
		`format = "mlx6"`:     "mlx6",
		`device = "upd:lo"`:   `"upd:lo": no such`,
		`device = "udp:l0"`:   `no interface "l0"`,
		`device = "shm,mlx"`:  `"mlx": no such`,
		`device = "eth:lo:x"`: `VLAN "x"`,
		"batch = 2":           "already defined",
		`device = "udp:eth0`:  `in "device = \"udp:eth0"`,
	} {
		assert.OK(t, os.WriteFile(name, []byte("batch = 1\r\n\r\n"+line+"\r\n"), 0o600))
		file, err := config.Load(name)
		if err == nil {
			err = file.CheckDevice()
		}
		if err == nil || !strings.HasPrefix(err.Error(), name+": line 3: ") || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: error is %v, expected the file name, line 3 and %q", line, err, expected)
		}
	}
}

func TestLoadRejectsFileAboveSizeLimit(t *testing.T) {
	if _, err := config.Load("/dev/zero"); err == nil || !strings.Contains(err.Error(), "limit of 64KiB") {
		t.Errorf("error is %v, expected it to name the size limit", err)
	}
}

func FuzzRead(f *testing.F) {
	f.Add([]byte(allKeysTOML))
	f.Fuzz(func(t *testing.T, text []byte) {
		if s, err := config.Read(bytes.NewReader(text)); err == nil {
			reloaded := assert.Must(config.Read(bytes.NewReader(assert.Must(s.TOML())(t))))(t)
			assert.Equal(t, "settings after a round trip", reloaded, s)
		}
	})
}
