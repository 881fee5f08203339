// Package mlx4 selects the ring format of ConnectX to ConnectX-3 adapters for the
// software HCA. Pass a [Format] to soft.Open in soft.Config.Format.
package mlx4

import "github.com/dpeng/dpeng/hw/internal/format/mlx4"

// Format is the mlx4 ring format. The zero value uses 32-byte CQEs, and
// Format{WideCQEs: true} uses 64-byte CQEs.
type Format = mlx4.Format
