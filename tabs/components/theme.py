"""Colours and type. The fonts come with Gradio, so the page fetches none from elsewhere."""

import gradio as gr


def theme() -> gr.themes.Base:
    both = {
        "body_background_fill": ("#f6f5f1", "#141716"),
        "background_fill_primary": ("#ffffff", "#1c201f"),
        "background_fill_secondary": ("#f1f0eb", "#242928"),
        "block_background_fill": ("#ffffff", "#1c201f"),
        "border_color_primary": ("#dfddd5", "#343b39"),
        "body_text_color": ("#1d2321", "#e9ecea"),
        "body_text_color_subdued": ("#5b635f", "#a5aeaa"),
        "block_title_text_color": ("*body_text_color", "*body_text_color"),
        "block_label_text_color": ("*body_text_color_subdued", "*body_text_color_subdued"),
        "input_background_fill": ("#fbfaf8", "#141716"),
        "input_border_color": ("#c9c7be", "#46504d"),
        "input_border_color_focus": ("*primary_700", "*primary_400"),
        "input_placeholder_color": ("#6d7470", "#8d9692"),
        "link_text_color": ("*primary_700", "*primary_300"),
        "color_accent_soft": ("#e3f3f0", "#173733"),
        "checkbox_border_color": ("#8d9692", "#6d7470"),
        "checkbox_background_color_selected": ("*primary_700", "*primary_600"),
        "checkbox_label_background_fill": ("*input_background_fill", "*input_background_fill"),
        "checkbox_label_background_fill_selected": ("*color_accent_soft", "*color_accent_soft"),
        "button_primary_background_fill": ("*primary_700", "*primary_400"),
        "button_primary_background_fill_hover": ("*primary_800", "*primary_300"),
        "button_primary_text_color": ("#ffffff", "#06231f"),
        "button_secondary_background_fill": ("#e9e7e0", "#2e3533"),
        "button_secondary_background_fill_hover": ("#dfddd5", "#3a4240"),
        "button_secondary_text_color": ("*body_text_color", "*body_text_color"),
        "button_cancel_background_fill": ("#fbe6e2", "#46231f"),
        "button_cancel_background_fill_hover": ("#f7d5cf", "#5a2b26"),
        "button_cancel_text_color": ("#8f2417", "#ffc4bb"),
    }
    return gr.themes.Base(
        primary_hue="teal",
        secondary_hue="teal",
        neutral_hue="stone",
        # Gradio's semi-bold file lacks the Latin letters.
        font=[gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), gr.themes.Font("sans-serif")],
        font_mono=[gr.themes.LocalFont("IBM Plex Mono"), gr.themes.Font("monospace")],
    ).set(
        **{name: light for name, (light, _) in both.items()},
        **{f"{name}_dark": dark for name, (_, dark) in both.items()},
        block_title_text_weight="600",
        block_radius="*radius_lg",
        input_radius="*radius_md",
        input_border_width="1px",
        checkbox_label_border_width="1px",
        button_large_text_size="*text_md",
    )
