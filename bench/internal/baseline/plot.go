package baseline

import (
	"image/color"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

var glyphStyles = map[Placement]draw.GlyphStyle{
	Far:      {Shape: draw.CircleGlyph{}, Radius: 3.5, Color: color.RGBA{0x00, 0x72, 0xb2, 0xff}},
	Near:     {Shape: draw.PyramidGlyph{}, Radius: 4, Color: color.RGBA{0xd5, 0x5e, 0x00, 0xff}},
	Siblings: {Shape: draw.BoxGlyph{}, Radius: 3.5, Color: color.RGBA{0x00, 0x9e, 0x73, 0xff}},
}

// SavePlot plots each row's speedup of dpeng over the reference baseline. The
// file's extension chooses the format, such as .svg or .png.
func SavePlot(file string, outcomes []Outcome) error {
	p := plot.New()
	outcomes = slices.Clone(outcomes)
	slices.Reverse(outcomes) // The first row is drawn at the top.
	p.Add(plotter.NewGrid())
	parityLine, err := plotter.NewLine(plotter.XYs{{X: 1, Y: -0.5}, {X: 1, Y: float64(len(outcomes)) - 0.5}})
	if err != nil {
		return err
	}
	p.Add(parityLine)
	for _, placement := range Placements() {
		if points := computeSpeedups(outcomes, placement); len(points) > 0 {
			scatter := &plotter.Scatter{XYs: points, GlyphStyle: glyphStyles[placement]}
			p.Add(scatter)
			p.Legend.Add(string(placement), scatter)
		}
	}

	names := make([]string, len(outcomes))
	for i, o := range outcomes {
		names[i] = o.Name
	}
	p.NominalY(names...)
	p.X.Label.Text = "speedup over UCX, or for net.Conn and blocking calls, over TCP"
	p.X.Min, p.X.Max, p.X.Scale = min(p.X.Min, 0.2), max(p.X.Max, 50), plot.LogScale{}
	p.X.Tick.Marker = plot.ConstantTicks{
		{Value: 0.2, Label: "0.2"}, {Value: 0.5, Label: "0.5"}, {Value: 1, Label: "1"}, {Value: 2, Label: "2"},
		{Value: 5, Label: "5"}, {Value: 10, Label: "10"}, {Value: 20, Label: "20"}, {Value: 50, Label: "50"},
	}
	p.Legend.Top = true
	sans := font.Font{Typeface: "Liberation", Variant: "Sans", Size: 10}
	p.X.Label.TextStyle.Font, p.X.Tick.Label.Font, p.Y.Tick.Label.Font, p.Legend.TextStyle.Font = sans, sans, sans, sans
	return p.Save(520, vg.Length(60+17*len(outcomes)), file)
}

func computeSpeedups(outcomes []Outcome, placement Placement) (points plotter.XYs) {
	for i, o := range outcomes {
		ratio := o.ByPlacement[placement].Ratio()
		if ratio == 0 {
			continue
		}
		if o.Test.IsLatency() {
			ratio = 1 / ratio
		}
		points = append(points, plotter.XY{X: ratio, Y: float64(i)})
	}
	return points
}
