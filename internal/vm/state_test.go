package vm

import "testing"

// reachable returns the states that some events lead to from a state.
func reachable(from State, allowed func(event) bool) map[State]bool {
	found := map[State]bool{from: true}
	for queue := []State{from}; len(queue) > 0; queue = queue[1:] {
		for e, next := range transitions[queue[0]] {
			if allowed(e) && !found[next] {
				found[next], queue = true, append(queue, next)
			}
		}
	}
	return found
}

func TestEveryStateIsReachedAndCanRunAgainOrClose(t *testing.T) {
	anyEvent := func(event) bool { return true }
	for state, events := range transitions {
		if !reachable(Running, anyEvent)[state] || !reachable(state, anyEvent)[Running] || events[closed] != Closed {
			t.Errorf("%s is cut off", state)
		}
	}
	if len(reachable(Closed, anyEvent)) != 1 {
		t.Error("a closed machine can come back")
	}
}

func TestOnlyAForcedSaveTakesAStoppingMachineToSleep(t *testing.T) {
	for state := range reachable(Stopping, func(e event) bool { return e != saveBegins && e != stopEnds }) {
		if state.Asleep() {
			t.Errorf("a stopping machine can become %s", state)
		}
	}
}
