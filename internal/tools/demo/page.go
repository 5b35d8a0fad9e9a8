package demo

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"
)

// A page is where the demo is told, in colour if that is a terminal.
type page struct {
	w        io.Writer
	colour   bool
	headings int
}

func newPage(w io.Writer) *page {
	file, ok := w.(*os.File)
	return &page{w: w, colour: ok && term.IsTerminal(int(file.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

func (p *page) heading(format string, args ...any) {
	p.headings++
	p.closing("%d. %s", p.headings, fmt.Sprintf(format, args...))
}

// closing is a heading with no number.
func (p *page) closing(format string, args ...any) {
	fmt.Fprintf(p.w, "\n%s\n\n", p.styled("1", fmt.Sprintf(format, args...)))
}

func (p *page) line(format string, args ...any) { fmt.Fprintf(p.w, "   "+format+"\n", args...) }

func (p *page) green(text string) string { return p.styled("32", text) }
func (p *page) red(text string) string   { return p.styled("31", text) }

func (p *page) styled(style, text string) string {
	if !p.colour {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

func bar(part float64) string {
	const width = 20
	done := int(part * width)
	return "[" + strings.Repeat("#", done) + strings.Repeat(".", width-done) + "]"
}

func milliseconds(d time.Duration) string { return fmt.Sprintf("%.0f ms", d.Seconds()*1000) }
