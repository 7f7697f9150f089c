#include "activations.h"
#include "adapters.h"
#include "attached.h"
#include "cut.h"
#include "experts/experts.h"
#include "graphs.h"
#include "kernels/kernels.h"
#include "lazy_ram.h"
#include "llama-graph.h"
#include "llama-memory.h"
#include "llama-model.h"
#include "llama-stage.h"
#include "options.h"
#include "outcomes.h"
#include "pooling.h"
#include "rotation.h"
#include "sharing/crew.h"
#include "sharing/share.h"
#include "shortcuts.h"
#include "slot.h"
#include "tally.h"
#include "threads.h"
#include "watched_files.h"
#include "weights.h"
#include "window.h"

#include <optional>

extern "C" {
#include "include/stage.h"
}

using namespace stagemesh;

struct sm_stage : llama_stage_i {
    const json         settings;
    const bool         exact = settings.at("options").at("exact");
    WatchedFiles       files{ settings.at("files").get<std::set<std::string>>() };
    bool               making_caches = true;  // until the first graph, whose nodes need real devices
    Cut                cut;
    Rotation           rotation;
    Adapters           adapters{ settings.at("adapters") };
    Weights            weights;
    std::optional<Crew>  crew;  // these two if several nodes compute it
    std::optional<Share> share;
    bool               spoilt = false;  // by a pass that did not end
    llama_model_ptr    model;
    std::optional<SideFile> side_file;
    Threads            threads = start_threads(settings.at("threads"));
    llama_context_ptr  context;
    std::optional<Graphs> graphs;
    std::unique_ptr<Journal> journal;
    std::optional<Attached> attached;
    std::optional<Outcomes> outcomes;  // of the last stage
    common_batch       batch, image;
    std::vector<SlotCache> slots;
    std::vector<float> blank;
    std::vector<float> rows;  // that leave with the last frame
    sm_output          output;
    std::optional<RowFormat> arriving, leaving;

    explicit sm_stage(json given) : settings(std::move(given)) {
        const json & options = settings.at("options");
        cut = { settings.at("start"), settings.at("end"), settings.at("layers"), { settings.at("inputs") }, { settings.at("outputs") },
                settings.at("taps") };
        arriving.emplace(options.value("activation_type", "f32"), cut.in.row_floats());
        leaving.emplace(options.value("activation_type", "f32"), cut.out.row_floats());
        if (const json & given = settings.at("crew"); !given.is_null()) {
            share.emplace(given, crew.emplace(given).wires, weights);
        }
        if (const size_t bytes = settings.at("on_disk")) {
            weights.leave_on_disk(settings.at("experts"), bytes);
        }
        load_model();

        // Every node must split a batch alike, and some GPUs cannot pool.
        const bool           pooled = settings.at("pooled") && (!share || share->alike || must_pool(*model));
        llama_context_params params = context_params(options, pooled);
        params.n_threads = params.n_threads_batch = settings.at("threads");
        params.op_offload = !weights.experts;  // a GPU would take the experts from where they are not
        const uint32_t count = params.n_seq_max, packs = settings.at("packs");
        params.n_seq_max *= std::max(packs, 1u);
        llama_context_params trial = params;
        if (pooled && packs == 0 && !settings.at("gpus").empty()) {
            trial.n_ctx = 256 * count;  // since a pool that is dear may not even fit
        }
        open(trial);
        params.kv_unified &= packs > 0 || !pool_is_dear(*context);
        if (params.n_ctx != trial.n_ctx || params.kv_unified != trial.kv_unified) {
            open(params);
        }
        adapters.reserve(*context);
        graphs.emplace(*context);
        batch = common_batch(context.get());
        image = common_batch(context.get());
        if (cut.is_last() && options.at("attached_tokens") > 0) {
            attached.emplace(side_file ? side_file->model() : model.get(), context.get(), params, options.at("attached_tokens"));
            llama_attach_threadpool(attached->cache(), threads.get(), nullptr);
        }
        for (uint32_t id = 0; id < count; id++) {
            slots.emplace_back(context.get(), journal.get(), attached ? attached->cache() : nullptr, id);
        }
        if (cut.is_last() && (!crew || crew->leads())) {
            outcomes.emplace(context.get(), options, count, packs == 0, attached ? &*attached : nullptr);
        }
        // A GPU takes a prompt's weights from RAM as the file has them, so a packed copy would be a second one.
        weights.read(settings.at("gpus").empty(), params.n_threads);
        files.check();
    }

    void open(const llama_context_params & params) {
        journal.reset();
        context.reset();
        if (share) {
            share->forget_caches();
        }
        if (settings.at("journaled") && settings.at("options").at("drafts")) {
            journal = std::make_unique<Journal>(params.n_seq_max);
        }
        making_caches = true;
        context       = open_context(model.get(), params);
        llama_attach_threadpool(context.get(), threads.get(), nullptr);
        if (crew || weights.experts) {
            llama_set_abort_callback(context.get(), [](void * self) { return static_cast<sm_stage *>(self)->must_stop(); }, this);
        }
    }

    // The node that first meets a silence is then the first to report it, and sends nothing that a failed read has spoilt.
    bool must_stop() const { return (crew && crew->wires.lost()) || (weights.experts && weights.experts->failed()); }

    void tell_progress(const std::function<void()> & tell) {
        if (crew) {
            crew->wires.on_reassured = tell;
        }
        if (weights.experts) {
            weights.experts->on_progress = [this, tell] {
                tell();
                if (crew) {
                    crew->wires.reassure();
                }
            };
        }
    }

    void load_model() {
        std::vector<ggml_backend_dev_t> gpus;
        for (const std::string name : settings.at("gpus")) {
            gpus.push_back(ggml_backend_dev_by_name(name.c_str()));
        }
        gpus.push_back(nullptr);
        std::vector<float> shares = settings.at("gpu_shares");
        shares.resize(llama_max_devices());
        std::string layers;
        for (const int layer : settings.at("cpu_expert_layers")) {
            layers += (layers.empty() ? "" : "|") + std::to_string(layer);
        }
        const std::string                      experts          = "blk\\.(" + layers + ")" + LLM_FFN_EXPS_REGEX;
        const llama_model_tensor_buft_override experts_in_ram[] = { { experts.c_str(), ggml_backend_cpu_buffer_type() }, {} };

        llama_model_params params    = model_params(settings.at("options"));
        params.stage                 = this;
        params.devices               = gpus.data();
        params.n_gpu_layers          = settings.at("gpu_layers");
        params.tensor_split          = shares.data();
        params.tensor_buft_overrides = layers.empty() ? nullptr : experts_in_ram;
        params.use_extra_bufts       = settings.at("repack");
        model                        = open_model(settings.at("header"), params);
        if (const json & side = settings.at("attached"); !side.is_null()) {
            side_file.emplace(side.at("header"), side.at("extents"), params);
        }
    }

    void load_weights(llama_model & loading) override {
        adapters.join(loading, [&] { weights.load(loading, settings.at("extents"), cut.is_last(), settings.at("slices")); });
    }

    size_t growth() const override { return (share ? Share::GROWTH : 1) * adapters.growth(); }

    ggml_backend_dev_t device(int layer, ggml_backend_dev_t planned) const override {
        const bool own = cut.start <= layer && (layer < cut.end || cut.is_last());  // MTP layers follow the last
        const bool ram = making_caches && ggml_backend_dev_type(planned) == GGML_BACKEND_DEVICE_TYPE_CPU;
        return !own || (making_caches && share && share->divides_caches_of(layer)) ? nowhere() : ram ? lazy_ram() : planned;
    }

    void edit_graph(llm_graph_result & result, const llm_graph_params & params) override {
        making_caches = false;
        // Upstream's shortcuts sum in an order that depends on the width.
        ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(params.backend_cpu));
        reinterpret_cast<void (*)(ggml_backend_t, bool)>(
            ggml_backend_reg_get_proc_address(cpu, "ggml_backend_cpu_set_use_ref"))(params.backend_cpu, exact);
        if (params.cparams.ctx_type == LLAMA_CONTEXT_TYPE_DEFAULT) {
            cut.apply(result, params);
            if (share) {
                share->edit_graph(result, params);
            }
            rotation.edit_graph(result);
            adapters.edit_graph(result, params);
            if (journal) {
                journal->edit_graph(result, params);
            }
            if (ggml_backend_sched_get_n_backends(params.sched) == 1) {
                if (cut.is_last() && params.n_outputs == 0 && !share) {  // a share has only what is read
                    skip_unread_nodes(result.get_gf());
                }
                update_states_in_place(result.get_gf());
                kernels::reuse_activations(result.get_gf());
            }
        }
        weights.note(result.get_gf());
    }

    // Later stages take their rows from the cut, but some layers must still know an image from text.
    void take_tile(const Window & window, std::string_view given) {
        const size_t width = llama_model_n_embd_inp(model.get());
        if (window.size() != batch.size() || (cut.start == 0 && given.size() != window.size() * width * sizeof(float))) {
            throw std::runtime_error("a tile must be alone in its frame, and have a row for each token");
        }
        blank.resize(width);
        image.clear();
        for (int i = 0; i < window.size(); i++) {
            const llama_pos at = window.position + i, axes[] = { at, at, at, 0 };
            const float *   row = cut.start == 0 ? reinterpret_cast<const float *>(given.data()) + i * width : blank.data();
            image.add_embd({ row, 1, width }, axes, window.slot, false);
        }
    }

    // One pass of every node. A follower calls it with the leader's order.
    void forward(const std::vector<Window> & windows, std::string_view given = {}) {
        spoilt = true;
        if (crew && crew->leads()) {
            share->candidates = outcomes ? outcomes->candidates(windows) : 0;
            crew->give(windows, given, share->candidates, *context);
        }
        pass(windows, given);
        if (crew) {
            if (!crew->leads()) {
                files.check();
            }
            crew->finish();
        }
        spoilt = false;
    }

    void pass(const std::vector<Window> & windows, std::string_view given) {
        const size_t width = width_of(windows);
        if (width > llama_n_batch(context.get()) || (cut.start > 0 && given.size() != width * arriving->bytes())) {
            throw std::runtime_error("a frame is too wide, or does not have a row for each token");
        }
        cut.in.rows = arriving->unpack(given.data(), width);
        batch.clear();
        for (const Window & window : windows) {
            slots.at(window.slot).rewind(window.position);
            if (journal) {
                journal->expect(context.get(), window.slot, window.position, window.size(), window.outputs > 0);
            }
            if (attached) {
                attached->rewind(window.slot, window.position);
            }
            // Every stage must split the batch alike, so all are told when it is for embeddings.
            llama_set_embeddings(context.get(), window.embed);
            for (const Input & input : inputs_of(window, slots.size())) {
                if (input.sequence >= int(llama_n_seq_max(context.get()))) {
                    throw std::runtime_error("a window holds more inputs than this model packs");
                }
                for (int i = 0; i < input.size; i++) {
                    const bool output = window.embed || (cut.is_last() && i >= window.size() - window.outputs);
                    batch.add(window.tokens.at(input.first + i), window.position + i, input.sequence, output);
                }
            }
        }
        rows.resize(batch.size() * cut.out.row_floats());
        cut.out.rows = rows.data();
        if (batch.size() == 0) {
            return;
        }
        const auto tile   = std::find_if(windows.begin(), windows.end(), [](const Window & each) { return each.tile.rows; });
        const bool is_text = tile == windows.end();
        if (!is_text) {
            take_tile(*tile, given);
        }
        llama_set_causal_attn(context.get(), model->hparams.causal_attn && (is_text || !tile->tile.two_way));
        rotation.follow(windows);
        adapters.choose(windows.front().adapters);
        graphs->choose(windows);
        const int status = llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, (is_text ? batch : image).get());
        if (weights.experts && weights.experts->failed()) {
            files.check();  // which names the likeliest cause
            weights.experts->check();
        }
        if (status != 0) {
            if (crew) {
                crew->wires.check();
            }
            throw std::runtime_error(with_logged_errors("llama.cpp could not compute the frame"));
        }
        if (attached) {
            attached->follow(batch);  // for a tile, the model's states beside the tokens that stand in for its rows
        }
        for (const Window & window : windows) {
            if (window.checkpoint >= 0) {
                slots[window.slot].checkpoint(window.checkpoint, window.position + window.size());
            }
            if (!window.lengths.empty()) {  // their cells are the slot's share of the pool
                for (const Input & input : inputs_of(window, slots.size())) {
                    llama_memory_seq_rm(llama_get_memory(context.get()), input.sequence, -1, -1);
                }
            }
        }
    }

    // A move that fails costs only computing again, so it ends no stage.
    std::string make(const json & move) {
        const int   slot  = move.at("slot");
        SlotCache & cache = slots.at(slot);
        if (outcomes) {
            outcomes->end_answer(slot);
        }
        if (spoilt) {
            return "its last frame was cut short";
        }
        try {
            if (move.at("type") == "Fork") {
                cache.fork(slots.at(move.at("source")), move.at("position"));
            } else if (move.at("type") == "Load") {
                cache.load(move.at("file"), move.at("position"));
            } else if (move.at("type") == "Save") {
                cache.save(move.at("file"), move.at("position"));
            }
        } catch (const std::exception & error) {
            return with_logged_errors(error.what());
        }
        return "";
    }

    sm_output compute(const std::vector<Window> & windows, std::string_view activations) {
        const size_t width = width_of(windows);
        forward(windows, activations);
        const auto ahead    = [&](const std::vector<Window> & steps) { forward(steps); };
        const json verdicts = outcomes ? outcomes->of(windows, ahead) : json::array();
        const auto seconds  = crew ? std::exchange(crew->computing, std::vector<double>(crew->wires.count)) : std::vector<double>();
        return { reply_json(json::array({ verdicts, seconds })), leaving->pack(rows.data(), width), width * leaving->bytes() };
    }

    void follow() {
        const size_t row = std::max(arriving->bytes(), llama_model_n_embd_inp(model.get()) * sizeof(float));
        if (const auto order = crew.value().take(*context, llama_n_batch(context.get()) * row)) {
            share->candidates = order->candidates;
            files.check();
            forward(order->windows, order->activations);
        }
    }

    json report() const {
        std::map<std::string, size_t> weight_bytes, cache_bytes;
        weights.add_bytes(weight_bytes);
        if (share) {
            share->add_bytes(cache_bytes);
        }
        for (const auto & [type, use] : context->memory_breakdown()) {
            if (use.context > 0 && type != ggml_backend_dev_buffer_type(nowhere())) {
                cache_bytes[ggml_backend_buft_name(type)] += use.context;
            }
        }
        if (journal) {
            journal->add_bytes(cache_bytes);
        }
        return {
            { "graphs_reused", llama_perf_context(context.get()).n_reused },
            { "looks_at_files", files.looks },
            { "pooled", context->get_cparams().kv_unified },
            { "weight_bytes", weight_bytes },
            { "cache_bytes", cache_bytes },
            { "expert_bytes", weights.experts ? weights.experts->report() : json::object() },
        };
    }
};

sm_stage * sm_stage_open(const char * settings) {
    return guarded([&] { return new sm_stage(json::parse(settings)); });
}

const char * sm_stage_measure(const char * settings) {
    return guarded([&] {
        const json  given = json::parse(settings);
        const Tally tally(given.at("gpus"));
        sm_stage    stage(given);
        if (stage.journal) {
            stage.journal->reserve(stage.context.get());
        }
        if (stage.attached) {
            reserve_every_frame(*stage.attached->cache());
        }
        stage.adapters.assume_widest(*stage.context);
        for (const bool embed : { false, true }) {
            llama_set_embeddings(stage.context.get(), embed || given.at("packs") > 0);
            reserve_every_frame(*stage.context);
        }
        json peaks = tally.peaks();
        peaks[""]  = peaks[""].get<size_t>() + (stage.cut.is_last() ? output_bytes(*stage.model, given.at("options")) : 0);
        return reply_json(peaks);
    });
}

void sm_stage_close(sm_stage * stage) {
    delete stage;
}

const sm_output * sm_stage_run(sm_stage * stage, const char * windows, size_t window_bytes, const char * activations,
                               size_t activation_bytes) {
    return guarded([&] {
        const json given = json::from_msgpack(windows, windows + window_bytes);
        stage->files.check();  // or a file that was cut short would crash the process
        stage->output = given.is_array() ? stage->compute(given, { activations, activation_bytes })
                                         : sm_output{ reply_json(stage->make(given)), "", 0 };
        stage->files.check();
        return &stage->output;
    });
}

void sm_stage_on_progress(sm_stage * stage, void (*tell)(void *), void * given) {
    stage->tell_progress([=] { tell(given); });
}

bool sm_stage_await_leader(sm_stage * stage, int socket) {
    return stage->crew->wires.await(0, socket);
}

bool sm_stage_follow(sm_stage * stage) {
    return guarded([&] {
        stage->follow();
        return true;
    });
}

int sm_stage_failure(sm_stage * stage) {
    const PeerLost * lost = stage->crew ? stage->crew->wires.lost() : nullptr;
    return !lost ? SM_FAILED : lost->silent < 0 ? SM_LOST : SM_SILENT + lost->silent;
}

const float * sm_stage_logits(sm_stage * stage, int index) {
    return guarded([&] { return llama_get_logits_ith(stage->context.get(), index); });
}

const char * sm_stage_report(sm_stage * stage) {
    return guarded([&] { return reply_json(stage->report()); });
}
