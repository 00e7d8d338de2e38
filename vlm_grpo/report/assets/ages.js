// The page of a killed run stays as it was, so its age is worked out when it is read.

function showAges() {
  for (const run of document.querySelectorAll(".run:has(.age)")) {
    const seconds = Math.max(0, Date.now() / 1000 - run.dataset.loggedAt);
    const age = seconds < 7200 ? counted(Math.floor(seconds / 60), "minute") : counted(Math.floor(seconds / 3600), "hour");
    const silent = seconds > run.dataset.quietSeconds;
    run.querySelector(".age b").textContent = `The last entry here is ${age} old${silent ? ": the run has probably stopped" : ""}.`;
    run.querySelector(".left").hidden = silent;
    if (silent) Object.assign(run.querySelector(".state"), { textContent: "Silent", className: "badge state silent" });
  }
  setTimeout(showAges, 30_000);
}
