//go:build e2e

package main

import (
	"fmt"
	"html"
	"strings"
)

// chart draws a separately scaled group of bars for each charted row. It shows only the first environment that was measured.
func chart(all []row) string {
	const width, left, longest, step = 720, 84, 500, 20
	var body strings.Builder
	y := 0
	text := func(x int, style, words string) {
		fmt.Fprintf(&body, "<text x=\"%d\" y=\"%d\" %s>%s</text>\n", x, y, style, html.EscapeString(words))
	}
	for _, r := range all {
		if !r.Charted || r.Where != all[0].Where {
			continue
		}
		if y == 0 {
			y += 26
			text(16, `font-size="16" font-weight="bold"`, r.Where+". Shorter is better.")
		}
		y += 32
		text(16, `font-weight="bold"`, strings.ReplaceAll(r.Name, "`", ""))
		for _, bar := range []struct {
			name, colour string
			value        float64
		}{{"runc", "#8c959f", r.Runc}, {"gVisor", "#bf8700", r.GVisor}, {"agentvm", "#0969da", r.Value}} {
			if bar.value == 0 {
				continue
			}
			y += step
			length := int(longest * bar.value / max(r.Runc, r.GVisor, r.Value))
			text(16, "", bar.name)
			fmt.Fprintf(&body, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"14\" fill=\"%s\"/>\n", left, y-12, length, bar.colour)
			text(left+length+8, "", r.quantity(bar.value))
		}
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, width, y+step, body.String())
}
