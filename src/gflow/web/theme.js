// Light, dark, or as the system has it. The browser remembers the choice, if it may.

const THEMES = ["auto", "light", "dark"];
const KEY = "gflow-theme";

function storage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}

export function offerThemes(button) {
  const show = (theme) => {
    document.documentElement.dataset.theme = theme;
    button.textContent = `Theme: ${theme}`;
  };
  show(THEMES.find((theme) => theme === storage()?.getItem(KEY)) ?? THEMES[0]);
  button.addEventListener("click", () => {
    const theme = THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length];
    show(theme);
    storage()?.setItem(KEY, theme);
  });
}
