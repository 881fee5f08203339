//go:build !verbs || !cgo

package verbs

import (
	"cmp"
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/sysfs"
)

var errVerbsNotBuilt = fmt.Errorf("%w in this build: install a C compiler, libibverbs-dev, librdmacm-dev and libibumad-dev, and build with -tags verbs", hw.ErrNoDevice)

// Open always fails in this build, which lacks cgo or the build tag "verbs".
func Open(cfg Config) (hw.Device, error) {
	_, err := sysfs.Find(sysfs.Host, cfg.Name)
	return nil, fmt.Errorf("open device %q: %w", cfg.Name, cmp.Or(err, errVerbsNotBuilt))
}
