package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire/capture"
)

// runWithCapture calls run with a function for [bench.Adapter].Capture that writes a pcapng
// file. The file is complete when runWithCapture returns, even if run failed. A write
// error cancels run's context, and is returned instead of run's error.
func runWithCapture(ctx context.Context, name string, run func(context.Context, func(hw.LinkLayer, []byte)) error) error {
	file, err := os.Create(name)
	if err != nil {
		return bench.BadInput(fmt.Errorf("capture: %w", err))
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w := capture.NewWriter(file)
	err = run(ctx, func(link hw.LinkLayer, frame []byte) {
		if w.Write(time.Now(), link, frame) != nil {
			cancel()
		}
	})
	if failure := errors.Join(w.Close(), file.Close()); failure != nil {
		return fmt.Errorf("capture: %w", failure)
	}
	return err
}
