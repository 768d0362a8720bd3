"""DeepSeek-V3: keys and values that are expanded from a latent vector, and experts in all but the first layers."""

from workbench.models.families.family import Family, FeedForward, Mixing


class DeepseekV3(Family):
    title = "DeepSeek-V3"
    model_types = ("deepseek_v3",)
    text_class = "DeepseekV3ForCausalLM"
    latent_attention = True

    @property
    def rotary_size(self) -> int:
        return self.number("qk_rope_head_dim")

    @property
    def dense_layers(self) -> int:
        """So many layers come before the first with experts."""
        return self.number("first_k_dense_replace")

    def mixing(self, index: int) -> Mixing:
        unrotated, value = self.number("qk_nope_head_dim"), self.number("v_head_dim")
        latent, query_rank = self.number("kv_lora_rank"), self.number("q_lora_rank")
        head_size = unrotated + self.rotary_size
        queries = self.heads * head_size
        if query_rank:
            shapes = {"q_a_proj": (query_rank, self.hidden), "q_b_proj": (queries, query_rank)}
        else:
            shapes = {"q_proj": (queries, self.hidden)}
        shapes["kv_a_proj_with_mqa"] = (latent + self.rotary_size, self.hidden)
        shapes["kv_b_proj"] = (self.heads * (unrotated + value), latent)
        shapes["o_proj"] = (self.hidden, self.heads * value)
        return Mixing(shapes, 5 * queries, self.heads, head_size)

    def feed_forward(self, index: int) -> FeedForward:
        experts, width = self.number("n_routed_experts"), self.number("moe_intermediate_size")
        if index < self.dense_layers or not experts:
            return super().feed_forward(index)
        return self.mixture(experts, width, width * self.number("n_shared_experts"))
