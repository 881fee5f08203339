package report

import (
	"fmt"
	"html/template"
	"image/color"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/palette/moreland"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

const (
	chartWidth, chartHeight = 430, 240 // points
	// maxMarkedPoints is the largest point count of a curve that is drawn with markers.
	maxMarkedPoints = 30
)

var (
	labelFont  = font.Font{Typeface: "Liberation", Variant: "Sans", Size: 9}
	labelColor = color.RGBA{0x57, 0x60, 0x6a, 0xff}
	gridColor  = color.RGBA{0xc8, 0xcf, 0xd8, 0xff}

	// palette is distinguishable with color vision deficiency.
	palette = []color.Color{
		color.RGBA{0x00, 0x72, 0xb2, 0xff}, color.RGBA{0xd5, 0x5e, 0x00, 0xff}, color.RGBA{0x00, 0x9e, 0x73, 0xff},
		color.RGBA{0xcc, 0x79, 0xa7, 0xff}, color.RGBA{0xe6, 0x9f, 0x00, 0xff}, color.RGBA{0x56, 0xb4, 0xe9, 0xff},
		color.RGBA{0x33, 0x33, 0x33, 0xff},
	}
)

// A chart is a set of curves on one pair of axes. Title and the curve names are user
// input, so they are kept out of the SVG and escaped by the HTML template.
type chart struct {
	Title, Note string
	Curves      []curve
	x, y        axis
}

type curve struct {
	Name   string
	points plotter.XYs
}

// color returns the color of curve i: from palette, or from a gradient if there are
// more curves than palette entries.
func (c chart) color(i int) color.Color {
	if len(c.Curves) <= len(palette) {
		return palette[i]
	}
	gradient := moreland.ExtendedKindlmann()
	gradient.SetMax(1)
	shade, _ := gradient.At(0.1 + 0.7*float64(i)/float64(len(c.Curves))) // The argument is within [0, 1].
	return shade
}

// Color returns the color of curve i in CSS notation.
func (c chart) Color(i int) string {
	r, g, b, _ := c.color(i).RGBA()
	return fmt.Sprintf("#%02x%02x%02x", r>>8, g>>8, b>>8)
}

// SVG draws the chart.
func (c chart) SVG() (template.HTML, error) {
	p, grid := plot.New(), plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = gridColor, gridColor
	p.Add(grid)
	for i, curve := range c.Curves {
		line, marks, err := plotter.NewLinePoints(curve.points)
		if err != nil {
			return "", err
		}
		line.Color, line.Width = c.color(i), 1.3
		marks.Color, marks.Shape, marks.Radius = line.Color, draw.CircleGlyph{}, 2
		if p.Add(line); len(curve.points) <= maxMarkedPoints {
			p.Add(marks)
		}
	}
	c.x.apply(&p.X)
	c.y.apply(&p.Y)

	canvas := vgsvg.New(chartWidth, chartHeight)
	p.Draw(draw.New(canvas))
	var text strings.Builder
	if _, err := canvas.WriteTo(&text); err != nil {
		return "", err
	}
	_, element, _ := strings.Cut(text.String(), "<svg") // Inline SVG must not have an XML declaration.
	return template.HTML("<svg" + element), nil
}
