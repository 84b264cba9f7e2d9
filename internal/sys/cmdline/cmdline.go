// Package cmdline reads the command lines of other programs.
package cmdline

import "strings"

// FlagValues returns the values of --name in a command line.
func FlagValues(args []string, name string) (values []string) {
	for i, arg := range args {
		if value, ok := strings.CutPrefix(arg, "--"+name+"="); ok {
			values = append(values, value)
		} else if arg == "--"+name && i+1 < len(args) {
			values = append(values, args[i+1])
		}
	}
	return values
}
